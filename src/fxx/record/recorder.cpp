#include "fxx/record/recorder.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/target.h"
#include "fxx/ops/traits.h"
#include "fxx/record/operators.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// The operators that are not simply recorded.
enum class Special : uint8_t {
  None,
  Literal,
  Number,
  Truth,
  Size,
  SameView,
  Batching,
  Check,
  Gradient,
  ModeChange,
  SettingChange,
  Seed,
  Unrecorded
};

Special classify(const Operator& op) {
  static const auto kSpecial = [] {
    using enum Special;
    constexpr auto kNames = std::to_array<std::pair<std::string_view, Special>>({
        {"aten::lift_fresh", Literal},
        {"aten::item", Number},
        {"aten::_local_scalar_dense", Number},
        {"aten::is_nonzero", Truth},
        {"aten::equal", Truth},
        {"aten::allclose", Truth},
        {"aten::sym_size.int", Size},
        {"aten::sym_numel", Size},
        {"aten::is_set_to", SameView},
        {"aten::_add_batch_dim", Batching},
        {"aten::_assert_scalar", Check},
        {"fxx::autograd_grad", Gradient},
        {"fxx::enter_grad_mode", ModeChange},
        {"fxx::exit_grad_mode", ModeChange},
        {"fxx::enter_autocast", ModeChange},
        {"fxx::exit_autocast", ModeChange},
        {"fxx::push_setting", SettingChange},
        {"fxx::pop_setting", SettingChange},
        {"fxx::manual_seed", Seed},
        {"fxx::set_rng_state", Seed},
    });
    ska::flat_hash_map<const Operator*, Special> table;
    for (const auto& [name, special] : kNames) table.emplace(&Operator::named(name), special);
    return table;
  }();
  if (const auto found = kSpecial.find(&op); found != kSpecial.end()) return found->second;
  return op.path().starts_with("profiler.") ? Special::Unrecorded : Special::None;
}

Stack call_unrecorded(const Operator& op, Stack stack) {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  op.handle().callBoxed(stack);
  return stack;
}

/// The answer of `is_nonzero`, `equal` or `allclose`, by way of a number that a graph can check.
bool ask_data(const Operator& op, const Stack& arguments) {
  c10::IValue truth = arguments[0];
  if (arguments.size() == 1) {
    if (truth.toTensor().scalar_type() != c10::kBool)
      truth = call_operator("aten::ne.Scalar", {truth, 0});
  } else {
    const bool exact = op.path() == "aten.equal.default";
    if (exact && !truth.toTensor().sym_sizes().equals(arguments[1].toTensor().sym_sizes()))
      return false;
    truth = call_operator("aten::all",
                          {call_operator(exact ? "aten::eq.Tensor" : "aten::isclose", arguments)});
  }
  return call_operator("aten::item", {truth}).toScalar().toBool();
}

/// Whether a call only asked about sizes or dtypes, as `result_type` does.
bool is_query(const Operator& op, const Stack& results) {
  return !results.empty() && op.path().starts_with("aten.") && !op.schema().is_mutable() &&
         std::ranges::none_of(results, [](const c10::IValue& result) {
           return result.isTensor() || is_tensor_list(result) || is_symbolic(result);
         });
}

/// For `batch_sizes[0]` of packed sequences, which PyTorch's layers pass to `int`: their number.
std::optional<c10::SymInt> count_of_packed(const Node* node) {
  const auto source = [](const Node* item, int64_t wanted) -> const Node* {
    const c10::IValue* index = item->args().back().constant();
    return index != nullptr && *index == wanted ? item->args()[0].node() : nullptr;
  };
  const auto calls = [](const Node* call, std::string_view path) {
    return call != nullptr && operator_of(*call) != nullptr && operator_of(*call)->path() == path;
  };
  if (!calls(node, "aten.select.int")) return std::nullopt;
  const Node* steps = source(node, 0);
  if (steps == nullptr || builtin_of(*steps) != Builtin::GetItem) return std::nullopt;
  const Node* pack = source(steps, 1);
  if (!calls(pack, "aten._pack_padded_sequence.default")) return std::nullopt;
  return pack->args()[1].node()->value.tensor()->sizes[0];
}

bool sets_memory_format(const Operator& op, const Stack& arguments) {
  const std::optional<int> index = op.schema().argumentIndexWithName("memory_format");
  return index && !arguments[*index].isNone();
}

void admit_results(const Operator& op, Stack& results) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    if (!is_plain(result) && !is_formatted(result))
      refuse(Reason::UnsupportedTensor, "the result of " + op.path());
  });
  for (c10::IValue& result : results) {
    // It is real if all the operands were numbers.
    if (result.isTensor() && result.toTensor().defined() && !is_fake(result.toTensor())) {
      result = fake_like(result.toTensor());
    }
  }
}

}  // namespace

void Host::refuse_foreign_tensor() { refuse(Reason::UnknownOrigin); }

Recorder::Recorder(Graph& graph, Host& host, std::shared_ptr<ExprPool> pool)
    : GraphBuilder(graph),
      host_(host),
      default_dtype_(c10::get_default_dtype_as_scalartype()),
      pool_(std::move(pool)),
      outer_on_assumption_(std::exchange(pool_->on_assumption, [this] { on_assumption(); })),
      outer_asserted_truth_(std::exchange(pool_->asserted_truth,
                                          [this] {
                                            catch_up();
                                            return host_.asserted_truth();
                                          })),
      outer_on_decision_(
          std::exchange(pool_->on_decision, [this](const Expr& expr) { on_decision(expr); })),
      numbers_(pool_,
               [this](Target f, Arguments args) { return append(std::move(f), std::move(args)); }),
      modes_([this](const Operator& op, Arguments args) {
        origin_ = host_.origin();
        return append(&op, std::move(args));
      }),
      settings_([this](const Operator& op, Arguments args) {
        origin_ = host_.origin();
        if (!modes_.muted) append(&op, std::move(args));
      }),
      memo_(*pool_) {
  resume();
}

Recorder::~Recorder() {
  if (is_listening()) suspend();
  pool_->on_decision = std::move(outer_on_decision_);
  pool_->on_assumption = std::move(outer_on_assumption_);
  pool_->asserted_truth = std::move(outer_asserted_truth_);
}

void Recorder::suspend() {
  stop_listening();
  clear_autocast_cache();
}

void Recorder::resume() { listen(); }

Recorder* Recorder::listening() {
  Listener* listener = Inference::current() == nullptr ? Listener::current() : nullptr;
  const bool records = listener != nullptr && typeid(*listener) == typeid(Recorder);
  return records ? static_cast<Recorder*>(listener) : nullptr;
}

void Recorder::on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
  const size_t count = handle.schema().arguments().size();
  Stack results = record(Operator::of(handle), keys, torch::jit::pop(stack, count));
  std::ranges::move(results, std::back_inserter(stack));
}

Stack Recorder::record(const Operator& op, c10::DispatchKeySet keys, Stack arguments) {
  const Special special = classify(op);
  if (special == Special::Unrecorded) return call_unrecorded(op, std::move(arguments));
  if (special == Special::Size) {
    const at::Tensor& self = arguments[0].toTensor();
    return {arguments.size() == 1 ? self.sym_numel() : self.sym_size(arguments[1].toInt())};
  }
  catch_up();
  if (std::optional<Stack> results = host_.expand(op, keys, arguments)) return std::move(*results);
  if (special == Special::Check) {
    const c10::IValue condition =
        is_symbolic(arguments[0]) ? host_.unwrap_number(arguments[0]) : arguments[0];
    const c10::SymBool holds = evaluate_symbolic(Builtin::Ne, condition.toScalar(), 0).toSymBool();
    TORCH_CHECK(assume(condition.isSymBool() ? condition.toSymBool() : holds),
                arguments[1].toStringView());
    return {};
  }
  if (special == Special::ModeChange) return record_mode_change(op, std::move(arguments));
  if (special == Special::SettingChange) {
    call_unrecorded(op, arguments);
    settings_.note(Setting::named(arguments[0].toStringView()));
    return {};
  }
  if (special == Special::Literal && !is_fake(arguments[0].toTensor())) {
    return record_literal(arguments[0].toTensor());
  }
  if (special == Special::Seed) {
    // Seeding is left to the graph: a recording must not disturb the generator.
    std::erase(unseeded_, arguments[0].toGenerator());
    append(&op, spell(op, arguments).args);
    return {};
  }
  return record_operator(op, keys, std::move(arguments));
}

/// Swaps real tensors for fakes, and says whether a wrapped number is symbolic.
bool Recorder::prepare_arguments(const Operator& op, Stack& arguments) {
  for (c10::IValue& value : arguments) {
    if (value.isSymFloat() || value.isSymBool()) value = host_.unwrap_number(value);
    if (value.isGenerator() && std::ranges::count(unseeded_, value.toGenerator()) > 0)
      refuse(Reason::FreshGenerator);
  }
  bool has_real = false;
  bool has_symbolic = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_fake(tensor)) return;
    has_real = has_real || !is_wrapped_number(tensor);
    has_symbolic = has_symbolic || (is_wrapped_number(tensor) && symbolic_number(tensor));
  });
  if (has_real) {
    if (op.handle().hasTag(at::Tag::inplace_view) && !is_fake(arguments[0].toTensor())) {
      refuse(Reason::ReshapedOuterTensor, op.path());
    }
    const auto faked = [&](const at::Tensor& t) { return is_wrapped_number(t) ? t : stand_in(t); };
    for (c10::IValue& value : arguments) value = map_tensors(value, faked);
  }

  return has_symbolic;
}

Stack Recorder::record_operator(const Operator& op, c10::DispatchKeySet keys, Stack arguments) {
  const bool has_symbolic = prepare_arguments(op, arguments);
  const Special special = classify(op);
  if (special == Special::Number || special == Special::Truth) {
    if (literals_.all_known(arguments)) return literals_.evaluate(op, arguments);
    if (special == Special::Truth) return {ask_data(op, arguments)};
    if (const auto count = count_of_packed(node_of(arguments[0].toTensor()))) return {*count};
  }

  if (special == Special::SameView) return {record_is_set_to(op, arguments)};

  // Unknown tensors are refused before any kernel sees them.
  CallArguments call = spell(op, arguments);
  bool is_probed = false;
  const auto infer_results = [&] {
    if (special == Special::Gradient) return fake_gradients(arguments);
    // What follows sees one item of the batch.
    if (special == Special::Batching)
      return infer(Operator::named("aten::select.int"), keys, {arguments[0], arguments[1], 0},
                   pool_)
          .results;
    Inferred inferred = infer(op, keys, arguments, pool_);
    is_probed = inferred.is_probed;
    return std::move(inferred.results);
  };
  Stack results;
  if (host_.has_real_values() && subgraph_depth_ == 0 && !op.path().starts_with("aten.")) {
    try {
      const RefusalLog unheard([] { return Origin(); });
      results = infer_results();
    } catch (const std::exception&) {
      raise_if_interrupt(std::current_exception());
      return record_untyped(op, arguments, std::move(call));
    }
  } else {
    auto failure = c10::make_scope_exit([&] { host_.note_failure(arguments); });
    results = memo_.results(op, keys, arguments, infer_results);
    failure.release();
  }
  if (numbers_.check_assumptions()) host_.review_assumptions(/*by_program=*/false);
  if (is_query(op, results)) {
    sensitivity_.autocast = true;
    return results;
  }
  admit_results(op, results);

  note_sharing(op, arguments);
  if (has_trait(op, Trait::SharesParts)) {
    const auto forbid = [&](const at::Tensor& t) { forbid_writes(t, "a part of a sparse tensor"); };
    for_each_tensor(arguments, forbid);
    for_each_tensor(results, forbid);
  }
  Node* node = append(&op, std::move(call.args), std::move(call.kwargs));
  if (results.size() == 1) bind(node, results[0]);
  if (results.size() > 1) bind(node, c10::ivalue::Tuple::create(results));
  if (is_probed) check_sizes(results);
  if (!handles_.empty())
    for_each_written(op, arguments, [&](const at::Tensor& tensor) { update_handles(op, tensor); });

  if (has_symbolic) {
    for_each_tensor(results, [&](const at::Tensor& result) { literals_.forget(result); });
  } else {
    literals_.observe(op, arguments, results);
  }
  note_sensitivity(op, arguments, results);
  return results;
}

/// The graph asks again, since its inputs may share memory where the examples did not.
bool Recorder::record_is_set_to(const Operator& op, const Stack& arguments) {
  const at::Tensor& a = arguments[0].toTensor();
  const at::Tensor& b = arguments[1].toTensor();
  const bool answer = storage_of(a) == storage_of(b) && a.sym_sizes() == b.sym_sizes() &&
                      a.sym_strides() == b.sym_strides() &&
                      a.sym_storage_offset() == b.sym_storage_offset();
  Node* asked = append(&op, spell(op, arguments).args);
  asked->value = Value(c10::Scalar(answer));
  assert_equal(asked, c10::IValue(answer), "is_set_to() has another answer than during the export");
  return answer;
}

void Recorder::assert_equal(Node* actual, const Argument& expected, const char* message) {
  static const Operator& assertion = Operator::named("aten::_assert_scalar");
  Node* is_same = append(Builtin::Eq, {actual, expected});
  is_same->value = Value(c10::Scalar(true));
  append(&assertion, {is_same, c10::IValue(message)});
}

/// For a custom operator that does not describe its results. Only their ranks are taken on trust.
Stack Recorder::record_untyped(const Operator& op, const Stack& arguments, CallArguments call) {
  Node* node = append(&op, std::move(call.args), std::move(call.kwargs));
  host_.note_draft_failure(Reason::NoShapeRule, op.path());
  const c10::IValue real = host_.real_value(*node).value_or(c10::IValue());
  const size_t count = op.schema().returns().size();
  Stack results = count == 1 ? Stack{real} : count == 0 ? Stack() : elements_of(real).vec();
  for (c10::IValue& result : results) {
    if (result.isScalar()) refuse(Reason::NoShapeRule, op.path());
    result = map_tensors(result, [&](const at::Tensor& tensor) {
      Sizes sizes;
      while (std::ssize(sizes) < tensor.dim()) sizes.push_back(unknown_int(pool_, {.low = 0}));
      return make_fake({sizes, dense_strides(sizes), 0, tensor.scalar_type(), tensor.device()});
    });
  }
  if (count > 0) bind(node, count == 1 ? results[0] : c10::ivalue::Tuple::create(results));
  check_sizes(results);
  literals_.observe(op, arguments, results);
  return results;
}

void Recorder::check_sizes(const Stack& values) {
  static const Operator& check = Operator::named("aten::_assert_tensor_metadata");
  static const Operator& size_of = Operator::named("aten::sym_size.int");
  for_each_tensor(values, [&](const at::Tensor& tensor) {
    Sequence sizes{Sequence::Kind::List, {}};
    for (const c10::SymInt& size : tensor.sym_sizes()) sizes.items.push_back(argument(size));
    if (tensor.layout() == at::kStrided) {
      append(&check, {tensor_argument(tensor), std::move(sizes)});
      return;
    }
    // That check would ask for its strides.
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      Node* size = append(&size_of, {tensor_argument(tensor), c10::IValue(d)});
      size->value = Value(c10::Scalar(tensor.sym_size(d)));
      assert_equal(size, sizes.items[d], "a sparse result has other sizes than the export found");
    }
  });
}

/// `torch.tensor(...)` makes a new tensor each time, so the graph must not hand out its own.
Stack Recorder::record_literal(const at::Tensor& real) {
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  // Borrowed memory, such as a NumPy array's, may change before the graph runs.
  const at::Tensor kept =
      real.storage().resizable() ? real : call_unrecorded(copy, {real}).front().toTensor();
  Node* node = append(&copy, {lift(kept, /*literal=*/true)});
  const Stack results = {fake_like(kept)};
  bind(node, results[0]);
  literals_.observe(copy, {kept}, results);
  return results;
}

/// These come from a graph that runs as part of the program.
Stack Recorder::record_mode_change(const Operator& op, Stack arguments) {
  const Mode mode =
      arguments[0].isString() ? Mode::autocast(arguments[0].toStringRef()) : Mode::grad();
  // A guard that excludes our key would put autocast's keys back with it.
  Stack results = std::move(arguments);
  op.handle().callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, results);
  if (results.empty()) {
    modes_.exited(this);
  } else {
    modes_.entered(this, mode);
  }
  return results;
}

void Recorder::record_call(Target target, const Stack& arguments, const c10::IValue& result) {
  catch_up();
  record_node(std::move(target), spell(arguments), result);
  // The callee may have looked at anything, and may write to any of its arguments.
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    literals_.forget(tensor);
    note_sharing(tensor);
  });
}

void Recorder::record_node(Target target, Arguments args, const c10::IValue& result) {
  origin_ = host_.origin();
  bind(append(std::move(target), std::move(args)), result);
}

bool Recorder::assume(const c10::SymBool& condition) {
  catch_up();
  const bool can_hold = expect(condition);
  if (!can_hold) host_.note_failure({condition});
  return can_hold;
}

void Recorder::keep_view_or_copy(const Operator& op, const at::Tensor& source,
                                 const at::Tensor& result) {
  const bool reshapes = !op.schema().argumentIndexWithName("memory_format");
  const c10::SymBool copies = reshapes ? reshape_copies(source, result.sym_sizes())
                                       : relayout_copies(source, result.sym_strides());
  const bool is_view = storage_of(result) == storage_of(source);
  const c10::SymBool is_empty = source.sym_numel().sym_eq(0);
  const c10::SymBool as_recorded = (is_view ? copies.sym_not() : copies).sym_or(is_empty);
  const std::optional<bool> always = as_recorded.maybe_as_bool();
  if (always == true) return;
  // A kernel copies if it cannot prove that a view will do, even where one does.
  const bool has_copied_in_doubt = reshapes && !is_view && op.path() != "aten.sum_to_size.default";
  if (always == false && has_copied_in_doubt)
    refuse(Reason::NotFunctional, "a write to this result, which may be a view,");
  if (!always && (has_copied_in_doubt || Symbolic::of(as_recorded).expr()->typical.toBool()))
    return require(as_recorded);
  // `to` and `sum_to_size` have rules of their own, whose answer only a size of 0 or 1 changes.
  for (const c10::SymInt& size : source.sym_sizes()) require(size.sym_gt(1));
}

/// The example itself need not meet it, since layouts are those of typical sizes.
void Recorder::require(const c10::SymBool& condition) {
  if (condition.maybe_as_bool()) return;
  append(&Operator::named("aten::_assert_scalar"),
         {argument(condition),
          c10::IValue("at these sizes a view would be a copy, or the reverse, and the model can "
                      "tell. Use view() or clone(), or export with these sizes")});
}

void Recorder::note_sharing(const Operator& op, const Stack& arguments) {
  if (uncopied_.empty() && read_only_.empty()) return;
  for_each_written(op, arguments, [this](const at::Tensor& tensor) { note_sharing(tensor); });
  if (has_trait(op, Trait::SeesMemory)) note_sharing(arguments[0].toTensor());
}

void Recorder::forbid_writes(const at::Tensor& tensor, std::string_view what) {
  const at::Tensor fake = stand_in(tensor);
  read_only_.emplace(storage_of(fake), std::pair(fake, what));
}

void Recorder::note_sharing(const at::Tensor& fake) {
  static const Operator& contiguous = Operator::named("aten::contiguous");
  if (const auto found = read_only_.find(storage_of(fake)); found != read_only_.end())
    refuse(Reason::UnsupportedCall, c10::str("a write to ", found->second.second));
  const auto [first, last] = uncopied_.equal_range(storage_of(fake));
  for (const auto& [storage, tensor] : std::ranges::subrange(first, last)) {
    sensitivity_.strides = true;
    keep_view_or_copy(contiguous, tensor, tensor);
  }
  if (subgraph_depth_ == 0) uncopied_.erase(first, last);
}

/// What an operator assumes is checked once its results are known.
void Recorder::on_assumption() {
  if (Inference::current() != nullptr) return;
  origin_ = host_.origin();
  numbers_.check_assumptions();
  host_.review_assumptions(/*by_program=*/true);
}

void Recorder::on_decision(const Expr& expr) {
  if (expr.kind == NumberKind::Bool && Inference::current() == nullptr && !is_in_subgraph())
    host_.note_decision(expr);
  std::vector<const Expr*> symbols;
  expr.collect_symbols(symbols);
  const bool is_on_data = std::ranges::find_first_of(symbols, from_real_values_) != symbols.end();
  if (is_on_data && !host_.asserted_truth()) host_.note_draft_failure(Reason::BranchOnData, {});
}

void Recorder::touch(const Stack& values) {
  for_each_tensor(values, [this](const at::Tensor& tensor) { tensor_argument(tensor); });
}

Node* Recorder::finish(const Stack& results) {
  catch_up();
  settings_.finish();
  Node* output = graph_.output(spell(results));
  for (Node* size : std::views::reverse(input_sizes_)) {
    if (size->uses().empty() && !keeps_sizes_) graph_.erase(*size);
  }
  return output;
}

void Recorder::catch_up() {
  if (c10::get_default_dtype_as_scalartype() != default_dtype_) {
    refuse(Reason::GlobalState, "the default dtype");
  }
  modes_.sync();
  settings_.sync();
  origin_ = host_.origin();
}

/// When a conversion returns its input, the program's two names mean one tensor, and so does the
/// graph. With other strides or under autocast they would be two.
void Recorder::note_sensitivity(const Operator& op, const Stack& arguments, const Stack& results) {
  if (results.size() != 1 || arguments.empty() || !results[0].isTensor() ||
      !results[0].isSameIdentity(arguments[0]) || op.schema().is_mutable()) {
    return;
  }
  sensitivity_.autocast |= op.path().starts_with("aten.to.") || op.path() == "aten.type_as.default";
  const at::Tensor& same = results[0].toTensor();
  // `to` takes every layout for contiguous, except that of images with the channels last.
  const bool may_copy = !op.path().starts_with("aten.to.") || same.dim() == 4 || same.dim() == 5;
  if (may_copy && sets_memory_format(op, arguments)) {
    uncopied_.emplace(storage_of(same), fake_view(same, same.sym_sizes(), same.sym_strides(), 0));
  }
}

Recorder::Subgraph::Subgraph(Recorder& recorder) : recorder_(recorder) {
  recorder.catch_up();
  before_ = recorder.graph_.last();
  first_id_ = recorder.graph_.id_limit();
  moves_ = recorder.bindings_.move_count();
  trial_.emplace(*recorder.pool_);
  recorder.literals_.forget_all();  // The subgraph may run any number of times.
  ++recorder.subgraph_depth_;
}

// NOLINTNEXTLINE(bugprone-exception-escape): it looks up only what it has bound.
Recorder::Subgraph::~Subgraph() {
  --recorder_.subgraph_depth_;
  if (!trial_) return;
  recorder_.numbers_.forget_from(first_id_);
  recorder_.bindings_.move_back(moves_, [](const Node&, const Node&) { return true; });
  const bool has_learned = trial_->has_learned();
  trial_.reset();
  if (has_learned) recorder_.bindings_.forget_cached_sizes();
  recorder_.literals_.forget_all();
  recorder_.memo_.clear();
}

Node* Recorder::Subgraph::parameter(const c10::IValue& fake) {
  Node* node = recorder_.graph_.create(Opcode::GetAttr, {Stem("carried")}, Text("carried"));
  recorder_.bind(node, fake);
  return node;
}

Region Recorder::Subgraph::region() {
  recorder_.modes_.sync();
  recorder_.settings_.sync();
  Region region = Region::between(*before_, *recorder_.graph_.root());
  // A constant that was lifted meanwhile comes after `before_` if that is the last state.
  std::erase_if(region.nodes, [](Node* node) { return node->opcode() == Opcode::Placeholder; });
  return region;
}

void Recorder::Subgraph::keep() {
  if (trial_) trial_->keep();
  trial_.reset();
}

}  // namespace fxx
