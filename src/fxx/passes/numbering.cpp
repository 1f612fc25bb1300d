#include "fxx/passes/numbering.h"

#include <ATen/core/function_schema.h>
#include <c10/util/overloaded.h>

#include <bit>

#include "fxx/ir/words.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/effects.h"
#include "fxx/record/settings.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

constexpr Words kOverwrite("copy_ zero_ fill_");
constexpr Words kUseGenerator(
    "fxx.manual_seed.default fxx.get_rng_state.default fxx.set_rng_state.default");

bool only_checks(const Operator& op) {
  return op.path().starts_with("aten._assert") || op.path().starts_with("aten.sym_constrain") ||
         op.path() == "fxx.check_layout.default";
}

/// Whether a call gives the elements of its first argument, and leaves them as they are.
bool is_identity(const Node& node, const Operator& op) {
  constexpr Words kScaleInPlace("aten.mul_.Tensor aten.div_.Tensor");
  // Indexing leaves these out or not, by what it knows of a size at the time.
  constexpr Words kMayKeepAll("aten.slice.Tensor aten.alias.default");
  if (kScaleInPlace.contains(op.path())) {
    const c10::IValue* factor = node.args()[1].constant();
    return factor != nullptr && factor->isInt() && factor->toInt() == 1;
  }
  if (!kMayKeepAll.contains(op.path())) return op.path() == "aten.resolve_neg.default";
  const TensorSpec* part = node.value.tensor();
  const TensorSpec* whole = node.args()[0].node()->value.tensor();
  return part != nullptr && whole != nullptr &&
         std::ranges::equal(part->sizes, whole->sizes,
                            [](auto& a, auto& b) { return known(a.sym_eq(b)); });
}

/// Generators and the host's objects are often made anew by each call, so all count as equal.
std::string exact_text(const c10::IValue& value) {
  if (value.isDouble()) return c10::str("float ", std::bit_cast<int64_t>(value.toDouble()));
  if (value.isGenerator() || value.isPyObject()) return value.tagKind();
  if (!value.isList() && !value.isTuple()) return c10::str(value.tagKind(), ' ', value);
  std::string text = "[";
  for (const c10::IValue& item : elements_of(value)) text += exact_text(item) + ',';
  return text + ']';
}

}  // namespace

bool is_literal(const Node& placeholder) {
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  return !placeholder.uses().empty() && operator_of(*(*placeholder.uses().begin()).user) == &copy;
}

Numbering::Number Numbering::of(std::string text) {
  const auto [entry, is_new] = texts_.emplace(std::move(text), entries_.size());
  if (is_new) entries_.emplace_back();
  return entry->second;
}

Numbering::Number Numbering::of(Parts parts, const Node* maker) {
  const auto [entry, is_new] = compounds_.emplace(std::move(parts), entries_.size());
  if (is_new) entries_.push_back({&entry->first, maker});
  return entry->second;
}

Origin Numbering::first_difference(Number a, Number b) const {
  const Node* maker = nullptr;
  for (;;) {
    const Entry& ours = entries_[a];
    const Entry& theirs = entries_[b];
    if (ours.maker != nullptr || theirs.maker != nullptr)
      maker = theirs.maker ? theirs.maker : ours.maker;
    if (a == b || !ours.parts || !theirs.parts || ours.parts->size() != theirs.parts->size()) break;
    const auto [left, right] = std::ranges::mismatch(*ours.parts, *theirs.parts);
    a = *left;
    b = *right;
  }
  return maker != nullptr ? maker->origin : Origin();
}

AbstractMachine::AbstractMachine(Numbering& numbering)
    : numbering_(numbering),
      context_(numbering.of(Numbering::Parts())),
      generator_(numbering.of("generator")),
      effects_(numbering.of("effects")) {}

AbstractMachine::Term AbstractMachine::new_tensor(Number contents) {
  memory_.push_back(contents);
  return {numbering_.of("whole"), {memory_.size() - 1}, /*is_whole=*/true};
}

AbstractMachine::Term AbstractMachine::state(const Node& placeholder, const at::Tensor& tensor) {
  if (is_literal(placeholder) && !tensor.is_meta()) {
    const at::Tensor dense = tensor.cpu().contiguous();
    const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    return {numbering_.of(c10::str(dense.dtype(), dense.sizes(), bytes))};
  }
  const auto [block, is_new] = storages_.emplace(storage_of(tensor), memory_.size());
  if (is_new) memory_.push_back(numbering_.of("as at first"));
  const void* identity = is_literal(placeholder) ? nullptr : tensor.unsafeGetTensorImpl();
  return {numbering_.of(c10::str("tensor ", identity)), {block->second}};
}

AbstractMachine::Number AbstractMachine::read(const Term& term) {
  if (term.is_whole) return memory_[term.memory[0]];
  if (term.memory.empty()) return term.identity;
  Numbering::Parts parts = {term.identity};
  for (const size_t block : term.memory) parts.push_back(memory_[block]);
  return numbering_.of(std::move(parts));
}

bool AbstractMachine::follow_blocks(const Node& node, Frame& frame) {
  const Operator* op = operator_of(node);
  if (op == nullptr || (!changes_mode(node) && !changes_setting(*op))) return false;
  const c10::IValue* subject = node.args()[0].constant();
  std::vector<Number>& open = blocks_[subject && subject->isString() ? subject->toStringRef() : ""];
  if (op->path().starts_with("fxx.enter") || op->path().starts_with("fxx.push")) {
    open.push_back(
        numbering_.of({frame.read(Sequence{Sequence::Kind::Tuple, node.args()})}, &node));
  } else if (!open.empty()) {
    open.pop_back();
  }
  Numbering::Parts innermost;
  for (const auto& [name, numbers] : blocks_) {
    if (!numbers.empty()) innermost.push_back(numbers.back());
  }
  context_ = numbering_.of(std::move(innermost));
  return true;
}

AbstractMachine::Frame::Frame(AbstractMachine& machine, const Graph& graph,
                              std::span<const Program::Dimension> dimensions)
    : machine_(machine),
      numbering_(machine.numbering_),
      dimensions_(dimensions),
      terms_(graph.id_limit()),
      position_(graph.root()) {}

void AbstractMachine::Frame::run_through(const Node& last) {
  while (position_ != &last) {
    position_ = position_->next();
    if (position_->is_call() && !machine_.follow_blocks(*position_, *this))
      terms_[position_->id()] = evaluate(*position_);
  }
}

AbstractMachine::Number AbstractMachine::Frame::read(const Argument& argument) {
  return argument.visit(c10::overloaded(
      [&](Node* node) {
        const c10::Scalar* number = node->value.number();
        const std::optional<Number> size = number ? size_number(*number) : std::nullopt;
        return size ? *size : machine_.read(terms_[node->id()]);
      },
      [&](const Sequence& sequence) {
        Numbering::Parts parts = {numbering_.of("sequence")};
        for (const Argument& item : sequence.items) parts.push_back(read(item));
        return numbering_.of(std::move(parts));
      },
      [&](const c10::IValue& constant) { return numbering_.of(exact_text(constant)); },
      [&](auto enumerator) { return numbering_.of(c10::str(enumerator)); }));
}

/// A size may be read off any tensor that has it, so one that the inputs decide goes by its text.
std::optional<AbstractMachine::Number> AbstractMachine::Frame::size_number(
    const c10::Scalar& number) {
  if (!number.isSymbolic()) return numbering_.of(exact_text(number));
  const Expr* expr = Symbolic::of(number).expr();
  if (expr->constant) return numbering_.of(exact_text(*expr->constant));
  std::vector<const Expr*> symbols;
  expr->collect_symbols(symbols);
  const auto is_dimension = [&](const Expr* symbol) {
    return std::ranges::any_of(dimensions_, [&](const Program::Dimension& dimension) {
      return original_expr_of(dimension.symbol) == symbol;
    });
  };
  if (!std::ranges::all_of(symbols, is_dimension)) return std::nullopt;
  return numbering_.of("size " + expr->str());
}

AbstractMachine::Term AbstractMachine::Frame::evaluate(const Node& node) {
  const Operator* op = operator_of(node);
  const std::optional<Builtin> builtin = builtin_of(node);
  if (builtin && is_control_flow(*builtin)) return control_flow(node);
  if (op != nullptr && only_checks(*op)) return {};
  if (op != nullptr && is_identity(node, *op)) return terms_[node.args()[0].node()->id()];
  if (builtin != Builtin::GetItem && !has_trait(node, Trait::RestridesOnly)) return call(node, op);

  // A view is the same whenever it is taken.
  const Term& base = terms_[node.args()[0].node()->id()];
  Numbering::Parts parts = {numbering_.of(qualified_name(node.target())), base.identity};
  for (const Argument& arg : std::span(node.args()).subspan(1)) parts.push_back(read(arg));
  for (const Keyword& keyword : node.kwargs()) parts.push_back(read(keyword.value));
  return {numbering_.of(std::move(parts), &node), base.memory};
}

AbstractMachine::Term AbstractMachine::Frame::call(const Node& node, const Operator* op) {
  const std::vector<const Node*> written =
      op != nullptr ? written_by(node) : std::vector<const Node*>();
  const auto read_unless = [&](bool is_overwritten, const Argument& argument) {
    const Node* target = is_overwritten ? argument.node() : nullptr;
    const TensorSpec* spec =
        target && terms_[target->id()].is_whole ? target->value.tensor() : nullptr;
    return spec != nullptr ? numbering_.of(c10::str(spec->dtype, c10::SymIntArrayRef(spec->sizes)))
                           : read(argument);
  };
  Numbering::Parts parts = {numbering_.of(qualified_name(node.target())), machine_.context_};
  const bool overwrites = !written.empty() && kOverwrite.contains(operation_of(node));
  for (const Argument& arg : node.args())
    parts.push_back(read_unless(overwrites && &arg == node.args().data(), arg));
  for (const auto& [name, value] : node.kwargs())
    parts.insert(parts.end(), {numbering_.of(name), read_unless(name == "out", value)});
  const bool uses_generator = op != nullptr && (draws(node) || kUseGenerator.contains(op->path()));
  if (uses_generator) parts.push_back(machine_.generator_);
  const Number result = numbering_.of(std::move(parts), &node);
  if (uses_generator) machine_.generator_ = result;

  for (size_t i = 0; i < written.size(); ++i) {
    for (const size_t block : terms_[written[i]->id()].memory)
      machine_.memory_[block] =
          numbering_.of(Numbering::Parts{result, numbering_.of(c10::str("write ", i))});
  }
  if (node.value.tensor() == nullptr && node.value.items() == nullptr) {
    if (node.value.number() == nullptr && written.empty() && !uses_generator)
      machine_.effects_ = numbering_.of({result, machine_.effects_}, &node);
    return {result};
  }
  const bool returns_written = written.size() == 1 && op->schema().returns().size() == 1 &&
                               op->schema().returns()[0].alias_info() != nullptr;
  if (returns_written) return terms_[written[0]->id()];
  return op != nullptr && may_alias(*op) ? view(node, result) : machine_.new_tensor(result);
}

/// A tensor that may share the memory of any input of `node`.
AbstractMachine::Term AbstractMachine::Frame::view(const Node& node, Number value) {
  Term term = machine_.new_tensor(value);
  for (const Use& use : node.inputs()) {
    for (const size_t block : terms_[use.value->id()].memory) {
      if (std::ranges::count(term.memory, block) == 0) term.memory.push_back(block);
    }
    term.is_whole = false;
  }
  return term;
}

/// Each function is run once, on the lists among the arguments.
AbstractMachine::Term AbstractMachine::Frame::control_flow(const Node& node) {
  Numbering::Parts parts = {numbering_.of(qualified_name(node.target()))};
  Arguments operands;
  for (const Argument& arg : node.args()) {
    if (const Sequence* list = arg.sequence())
      operands.insert(operands.end(), list->items.begin(), list->items.end());
    const bool is_function = arg.node() != nullptr && arg.node()->value.graph() != nullptr;
    if (!is_function && &arg != &node.args().back()) parts.push_back(read(arg));
  }
  for (const Argument& arg : node.args()) {
    const auto* body = arg.node() != nullptr ? arg.node()->value.graph() : nullptr;
    if (body == nullptr) continue;
    Frame inner(machine_, **body, dimensions_);
    const Node* formal = (*body)->root();
    for (const Argument& operand : operands) {
      formal = formal->next();
      inner[*formal] = operand.node() ? terms_[operand.node()->id()] : Term{read(operand)};
    }
    inner.run_through(*(*body)->last());
    parts.push_back(inner.read((*body)->last()->args()[0]));
  }
  return machine_.new_tensor(numbering_.of(std::move(parts), &node));
}

}  // namespace fxx
