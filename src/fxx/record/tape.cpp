#include "fxx/record/tape.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

c10::IValue as_one_value(c10::ArrayRef<c10::IValue> results) {
  return results.size() == 1 ? results[0] : c10::ivalue::Tuple::create(results.vec());
}

c10::ArrayRef<c10::IValue> parts_of(const c10::IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

}  // namespace

Tape::Tape(Graph& graph, Host& host, Undo* undo) : graph_(graph), host_(host), undo_(undo) {
  forget_modes();
  listen();
}

Tape::Attention Tape::attend(Attention attention) {
  if (attention_ == Attention::Record && attention == Attention::Observe) follow_modes();
  return std::exchange(attention_, attention);
}

void Tape::declare(const at::Tensor& tensor, uint32_t source) {
  bindings_.emplace(tensor.unsafeGetTensorImpl(),
                    Binding{.pin = decltype(Binding::pin)(tensor.getIntrusivePtr()),
                            .requires_grad = tensor.requires_grad(),
                            .source = source});
  outer_.insert(storage_of(tensor));
  unwritten_[storage_of(tensor)].push_back(tensor);
}

bool Tape::knows(const at::Tensor& tensor) const {
  return bindings_.count(tensor.unsafeGetTensorImpl()) > 0;
}

bool Tape::is_sized_by_data(const at::Tensor& tensor) const {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  return found != bindings_.end() && found->second.sized_by_data;
}

bool Tape::is_literal(const at::Tensor& tensor) const {
  return is_wrapped_number(tensor) || (literals_.count(storage_of(tensor)) > 0 && knows(tensor));
}

void Tape::on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
  const auto redispatch = [&] { handle.redispatchBoxed(keys.remove(kRecordKey), &stack); };
  const auto run_whole = [&] {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    redispatch();
  };
  if (stopped_ || attention_ == Attention::Ignore) return run_whole();
  auto known = facts_.find(&handle.schema());
  if (known == facts_.end()) known = facts_.emplace(&handle.schema(), Operator::of(handle)).first;
  const OperatorFacts& facts = known->second;
  ++call_count_;

  const auto run_foreign = [&] {
    const auto resume =
        c10::make_scope_exit([this, outer = attend(Attention::Observe)] { attend(outer); });
    host_.run_operator(/*foreign=*/true, redispatch);
  };
  const auto run = [&] {
    const bool foreign = !facts.is_aten && !facts.is_ignored && attention_ != Attention::Display;
    foreign ? run_foreign() : host_.run_operator(/*foreign=*/false, run_whole);
  };
  if (facts.is_ignored) return run();
  attention_ == Attention::Record ? record_call(facts, stack, run)
                                  : observe_call(facts, stack, run);
}

void Tape::attempt(c10::function_ref<void()> work) {
  try {
    if (!stopped_) work();
  } catch (const Refusal& refusal) {
    host_.give_up(refusal.reason(), refusal.subject());
  }
}

void Tape::observe_call(const OperatorFacts& facts, const Stack& stack,
                        c10::function_ref<void()> run) {
  const auto arguments = torch::jit::last(stack, facts.op->schema().arguments().size());
  if (attention_ == Attention::Observe) {
    attempt([&] { note_effects(facts, arguments); });
  } else {
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      if (knows(tensor) && shown_.count(storage_of(tensor)) == 0) freeze(tensor);
    });
  }
  run();
}

void Tape::record_call(const OperatorFacts& facts, Stack& stack, c10::function_ref<void()> run) {
  const c10::FunctionSchema& schema = facts.op->schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  if (facts.is_literal && !knows(arguments[0].toTensor())) {
    attempt([&] { record_literal(arguments[0].toTensor()); });
    return run();
  }
  bool literal = facts.is_aten && !facts.is_random && !facts.is_unset;
  bool sized_by_data = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    literal = literal && is_literal(tensor);
    sized_by_data = sized_by_data || is_sized_by_data(tensor);
  });
  if (facts.is_query || facts.reads_data) {
    if (facts.reads_data && !literal) host_.give_up(Reason::ReadsData, facts.op->path());
    if (sized_by_data) host_.give_up(Reason::ReadsDataDependentSize, facts.op->path());
    return run();
  }
  sized_by_data = sized_by_data || (!literal && facts.is_sized_by_data(arguments));

  CallArguments call;
  attempt([&] {
    follow_modes();
    call = spell_call(schema, arguments, [this](const c10::IValue& v) { return argument(v); });
    note_effects(facts, arguments);
    if (sized_by_data) note_fallible(facts.op->path());
  });
  // A second reference would keep a factory's result from being the tensor that Python gets.
  const c10::TensorImpl* first =
      !arguments.empty() && arguments[0].isTensor() ? arguments[0].unsafeToTensorImpl() : nullptr;
  try {
    run();
  } catch (const c10::OutOfMemoryError&) {
    host_.give_up(Reason::CaughtOperatorError, facts.op->path());
    throw;
  } catch (...) {
    if (fallible_) host_.give_up(Reason::CaughtOperatorError, facts.op->path());
    throw;
  }

  attempt([&] {
    const c10::IValue result = as_one_value(torch::jit::last(stack, schema.returns().size()));
    const bool did_nothing = facts.is_aten && !schema.is_mutable() && !sized_by_data &&
                             result.isTensor() && result.unsafeToTensorImpl() == first;
    if (!did_nothing) {
      record_result(facts, std::move(call), result, sized_by_data);
      note_values(result, literal);
    }
    fallible_ = false;
  });
}

void Tape::record_result(const OperatorFacts& facts, CallArguments call, const c10::IValue& result,
                         bool sized_by_data) {
  // The number of these results, or of their dimensions, follows the sizes.
  if (sized_by_data && (result.isList() || facts.op->path().starts_with("aten.squeeze")))
    throw Refusal(Reason::ReadsDataDependentSize, facts.op->path());
  const bool is_number = result.isTensor() && result.toTensor().dim() == 0;
  bind(append(facts.op, std::move(call.args), std::move(call.kwargs)), result,
       sized_by_data && !is_number);
  if (!facts.is_aten && !sized_by_data) check_sizes(result);
}

/// `torch.tensor(...)` makes a new tensor each time, so the graph must not hand out its own.
void Tape::record_literal(const at::Tensor& tensor) {
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  follow_modes();
  bind(append(&copy, {add_input({tensor.clone()})}), tensor, /*sized_by_data=*/false);
  note_values({tensor}, /*literal=*/true);
}

void Tape::record(const Operator& op, const Stack& arguments, const at::Tensor& result) {
  follow_modes();
  Arguments args;
  for (const c10::IValue& value : arguments) args.push_back(argument(value));
  bind(append(&op, std::move(args)), result, is_sized_by_data(arguments[0].toTensor()));
}

void Tape::record_opaque(Target target, const Stack& arguments, const c10::IValue& result) {
  forget_modes();
  Arguments args;
  for (const c10::IValue& value : arguments) args.push_back(argument(value));
  bool sized_by_data = false;
  for_each_tensor(arguments, [&](const at::Tensor& t) { sized_by_data |= is_sized_by_data(t); });
  bind(append(std::move(target), std::move(args)), result, sized_by_data);
  note_values(result, /*literal=*/false);
  if (!sized_by_data) check_sizes(result);
  fallible_ = false;
}

void Tape::follow_requires_grad(const at::Tensor& tensor) {
  static const Operator& set = Operator::named("aten::requires_grad_");
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  if (found == bindings_.end() || found->second.requires_grad == tensor.requires_grad()) return;
  if (!tensor.is_leaf()) return;  // It is a view, and follows its base.
  if (found->second.source) note_irreversible();
  record(set, {tensor, tensor.requires_grad()}, tensor);
}

void Tape::check_sizes(const c10::IValue& result) {
  static const Operator& check = Operator::named("aten::_assert_tensor_metadata");
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    append(&check, {node_of(tensor), argument(tensor.sizes()), {}, tensor.scalar_type()});
  });
}

void Tape::note_effects(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) {
  if (facts.may_fail(arguments) && !facts.is_query) note_fallible(facts.op->path());
  if (facts.is_random) note_draw(arguments);
  const auto written = facts.written(arguments);
  if (written.empty()) return;
  // A write that autograd records cannot be taken out of its history again.
  bool in_history = false;
  if (c10::GradMode::is_enabled() && facts.op->schema().is_mutable())
    for_each_tensor(arguments, [&](const at::Tensor& t) { in_history |= t.requires_grad(); });
  for (const size_t position : written) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      note_write(tensor, !in_history && !facts.changes_shape);
    });
  }
}

void Tape::note_fallible(std::string_view subject) {
  if (footprint_.irreversible) throw Refusal(Reason::CannotUndo, subject);
  fallible_ = true;
}

void Tape::note_write(const at::Tensor& tensor, bool reversible) {
  static const Operator& clone = Operator::named("aten::clone");
  const Storage storage = storage_of(tensor);
  literals_.erase(storage);
  if (const auto found = shown_.find(storage); found != shown_.end()) {
    for (const auto& [shown, output] : found->second) {
      // A copy would print another `grad_fn`.
      if (!output || shown.requires_grad())
        throw Refusal(Reason::OutOfOrder, "a tensor that print, min or max has seen");
      outputs_[*output] = graph_.call(&clone, {node_of(shown)});
    }
    shown_.erase(found);
  }
  if (!reversible && outer_.count(storage) > 0) note_irreversible();
  const auto found = unwritten_.find(storage);
  if (found == unwritten_.end()) return;
  for (const at::Tensor& owner : found->second) {
    node_of(owner);
    const auto input = std::ranges::find_if(
        inputs_, [&](const Input& candidate) { return candidate.tensor.is_same(owner); });
    footprint_.changes.emplace_back(static_cast<size_t>(input - inputs_.begin()));
    if (undo_ != nullptr) undo_->save(owner);
  }
  unwritten_.erase(found);
}

void Tape::note_draw(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<at::Generator> generator;
  c10::Device device = c10::kCPU;
  for (const c10::IValue& value : arguments) {
    if (value.isGenerator()) generator = value.toGenerator();
    if (value.isDevice()) device = value.toDevice();
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
      device = value.toTensor().device();
  }
  if (device.is_meta()) return;
  const Footprint::Change change =
      generator ? *generator : at::globalContext().defaultGenerator(device);
  if (std::ranges::count(footprint_.changes, change) > 0) return;
  footprint_.changes.push_back(change);
  if (undo_ != nullptr) undo_->save(std::get<at::Generator>(change));
}

void Tape::note_values(c10::ArrayRef<c10::IValue> tensors, bool literal) {
  if (!literal && literals_.empty()) return;
  for_each_tensor(tensors, [&](const at::Tensor& tensor) {
    literal ? void(literals_.insert(storage_of(tensor)))
            : void(literals_.erase(storage_of(tensor)));
  });
}

/// The caller's modes are guarded, so each change can set its state outright and needs no exit.
void Tape::follow_modes() {
  const size_t before = graph_.id_limit();
  modes_->sync();  // NOLINT(bugprone-unchecked-optional-access): the constructor sets it.
  if (graph_.id_limit() == before) return;
  footprint_.changes_modes = true;
  forget_modes();
}

void Tape::forget_modes() {
  modes_.emplace(
      [this](const Operator& op, Arguments args) { return graph_.call(&op, std::move(args)); });
}

size_t Tape::output(const at::Tensor& tensor) {
  outputs_.emplace_back(node_of(tensor));
  return outputs_.size() - 1;
}

size_t Tape::output_as_it_is(const at::Tensor& tensor) {
  const size_t position = output(tensor);
  shown_[storage_of(tensor)].push_back({tensor, position});
  return position;
}

void Tape::freeze(const at::Tensor& tensor) { shown_[storage_of(tensor)].push_back({tensor}); }

void Tape::finish() {
  stop();
  for (Node* node = graph_.last(); node != graph_.root(); node = node->previous()) {
    const auto* builtin = std::get_if<Builtin>(&node->target());
    const auto is_output = [&](const Argument& output) { return output.node() == node; };
    if (builtin != nullptr && node->uses().empty() && std::ranges::none_of(outputs_, is_output))
      graph_.erase(*node);
  }
  graph_.output(std::move(outputs_));
}

Node* Tape::append(Target target, Arguments args, Keywords kwargs) {
  constexpr size_t kMaxNodes = 1'000'000;
  if (graph_.id_limit() > kMaxNodes) throw Refusal(Reason::TooLong, "a million");
  Node* node = graph_.call(std::move(target), std::move(args), std::move(kwargs));
  if (fallible_) {
    footprint_.last_fallible = node->id();
    footprint_.changes_before_failure = footprint_.changes.size();
  }
  return node;
}

Argument Tape::argument(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    if (!is_wrapped_number(tensor)) return node_of(tensor);
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    return c10::IValue(tensor.item());
  }
  if (value.isObject() || value.isStorage() || is_symbolic(value))
    throw Refusal(Reason::OpaqueObject, "an operator's " + value.tagKind());
  if (!value.isList() && !value.isTuple()) return value;
  Sequence sequence{value.isList() ? Sequence::Kind::List : Sequence::Kind::Tuple, {}};
  sequence.items.reserve(parts_of(value).size());
  for (const c10::IValue& item : parts_of(value)) sequence.items.push_back(argument(item));
  return sequence;
}

Node* Tape::node_of(const at::Tensor& tensor) {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  if (found == bindings_.end())
    throw Refusal(is_plain(tensor) ? Reason::UnknownObject : Reason::SpecialTensor, "a tensor");
  Binding& binding = found->second;
  if (binding.node == nullptr) binding.node = add_input({tensor, binding.source});
  return binding.node;
}

Node* Tape::add_input(const Input& input) {
  inputs_.push_back(input);
  return last_input_ = graph_.placeholder(input.source ? "arg" : "constant", last_input_);
}

void Tape::bind(Node* node, const c10::IValue& result, bool sized_by_data) {
  if (result.isList() || result.isTuple()) {
    int64_t index = 0;
    for (const c10::IValue& item : parts_of(result))
      bind(append(Builtin::GetItem, {node, c10::IValue(index++)}), item, sized_by_data);
  }
  if (!result.isTensor() || !result.toTensor().defined()) return;
  const at::Tensor& tensor = result.toTensor();
  if (!is_plain(tensor))
    throw Refusal(Reason::SpecialTensor, "the result of " + qualified_name(node->target()));
  Binding& binding = bindings_
                         .emplace(tensor.unsafeGetTensorImpl(),
                                  Binding{decltype(Binding::pin)(tensor.getIntrusivePtr())})
                         .first->second;
  binding.node = node;
  binding.sized_by_data = sized_by_data;
  binding.requires_grad = tensor.requires_grad();
}

}  // namespace fxx
