#include "fxx/record/real_recorder.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "fxx/record/heap_trimming.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

c10::IValue as_one_value(c10::ArrayRef<c10::IValue> results) {
  return results.size() == 1 ? results[0] : c10::ivalue::Tuple::create(results.vec());
}

/// Whether a `__torch_dispatch__` gets the call, be it a subclass's or a mode's.
bool is_handled_in_python(c10::ArrayRef<c10::IValue> arguments) {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
         any_tensor_in(arguments, has_python_dispatch);
}

/// Of results whose sizes follow the values of the arguments.
Sizing sizing_by_values(bool literal, bool literals_vary) {
  if (!literal) return Sizing::ByData;
  return literals_vary ? Sizing::Varying : Sizing::Fixed;
}

/// A second reference would keep a factory's result from being the tensor that Python gets.
const c10::TensorImpl* first_tensor(c10::ArrayRef<c10::IValue> arguments) {
  const bool has_one =
      !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().defined();
  return has_one ? arguments[0].unsafeToTensorImpl() : nullptr;
}

/// Whether other inputs may turn a copy of the first argument into that tensor, or the reverse.
bool may_copy_first(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments, Sizing sizing,
                    bool has_numbers) {
  const bool may_drop_nothing = has_numbers && facts.is_random && !facts.op->schema().is_mutable();
  return may_drop_nothing || (sizing != Sizing::Fixed && facts.may_copy(arguments));
}

/// Whether a call has returned `tensor` unchanged, and nothing else.
bool gives_back(const OperatorFacts& facts, const Stack& stack, const c10::TensorImpl* tensor) {
  const c10::FunctionSchema& schema = facts.op->schema();
  return facts.is_aten && !schema.is_mutable() && schema.returns().size() == 1 &&
         stack.back().isTensor() && stack.back().unsafeToTensorImpl() == tensor;
}

}  // namespace

RealRecorder::RealRecorder(Graph& graph, Host& host, Undo* undo)
    : GraphBuilder(graph), host_(host), undo_(undo) {
  forget_modes();
  listen();
}

RealRecorder::~RealRecorder() {
  if (settings_) settings_->release();
}

RealRecorder::CallPolicy RealRecorder::set_policy(CallPolicy policy) {
  if (policy_ == CallPolicy::Record && policy == CallPolicy::Observe) catch_up();
  return std::exchange(policy_, policy);
}

void RealRecorder::declare(const at::Tensor& tensor, uint32_t source, Sizing sizing) {
  bindings_.emplace(tensor.unsafeGetTensorImpl(),
                    Binding{.pin = decltype(Binding::pin)(tensor.getIntrusivePtr()),
                            .sizing = sizing,
                            .requires_grad = tensor.requires_grad(),
                            .source = source});
  outer_.insert(storage_of(tensor));
  unwritten_[storage_of(tensor)].push_back(tensor);
}

bool RealRecorder::knows(const at::Tensor& tensor) const {
  return bindings_.count(tensor.unsafeGetTensorImpl()) > 0;
}

bool RealRecorder::is_literal(const at::Tensor& tensor) const {
  return is_wrapped_number(tensor) || (literals_.count(storage_of(tensor)) > 0 && knows(tensor));
}

void RealRecorder::on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                           Stack& stack) {
  const auto redispatch = [&] { handle.redispatchBoxed(keys.remove(kRecordKey), &stack); };
  const auto run_whole = [&] {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    redispatch();
  };
  const bool is_idle = stopped_ || policy_ == CallPolicy::Ignore;
  if (is_idle && !accepts_boxes_) return run_whole();
  auto known = facts_.find(&handle.schema());
  if (known == facts_.end()) known = facts_.emplace(&handle.schema(), Operator::of(handle)).first;
  const OperatorFacts& facts = known->second;
  if (at::Tensor* wanted = std::exchange(parsed_scalar, nullptr);
      wanted != nullptr && facts.op->path() == "aten.item.default" &&
      knows(stack.back().toTensor()) && !is_literal(stack.back().toTensor())) {
    *wanted = stack.back().toTensor();
    throw std::runtime_error("a tensor stands for a number");
  }
  ++call_count_;
  const Boxes boxes = accepts_boxes_ ? unbox(facts, stack) : Boxes();
  if (is_idle) return run_whole();

  const auto run_foreign = [&] {
    const CallPolicyGuard observing(*this, CallPolicy::Observe);
    host_.run_operator(/*foreign=*/true, redispatch);
  };
  const auto run = [&] {
    const bool foreign = (!facts.is_aten || keys.has(c10::DispatchKey::Python)) &&
                         !facts.is_ignored && policy_ != CallPolicy::Display;
    if (foreign) {
      run_foreign();
    } else {
      host_.run_operator(/*foreign=*/false, run_whole);
    }
  };
  if (facts.is_ignored) return run();
  if (policy_ == CallPolicy::Record) {
    record_call(facts, stack, boxes, run);
  } else {
    observe_call(facts, stack, run);
  }
}

void RealRecorder::attempt(c10::function_ref<void()> work) {
  try {
    if (!stopped_) work();
  } catch (const Refusal& refusal) {
    host_.give_up(refusal.reason(), refusal.subject());
  }
}

void RealRecorder::observe_call(const OperatorFacts& facts, const Stack& stack,
                                c10::function_ref<void()> run) {
  const auto arguments = torch::jit::last(stack, facts.op->schema().arguments().size());
  if (policy_ == CallPolicy::Observe) {
    attempt([&] { note_effects(facts, arguments); });
  } else {
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      if (knows(tensor) && shown_.count(storage_of(tensor)) == 0) freeze(tensor);
    });
  }
  run();
  // A backward pass binds no tensor, but leaves holes too.
  if (torch::autograd::get_current_node() != nullptr)
    for_each_tensor(torch::jit::last(stack, facts.op->schema().returns().size()), trim_heap_after);
}

bool RealRecorder::gives_literals(const OperatorFacts& facts,
                                  c10::ArrayRef<c10::IValue> arguments) const {
  return facts.is_aten && !facts.is_random && !facts.is_unset &&
         !any_tensor_in(arguments, [&](const at::Tensor& t) { return !is_literal(t); });
}

void RealRecorder::record_call(const OperatorFacts& facts, Stack& stack, const Boxes& boxes,
                               c10::function_ref<void()> run) {
  const c10::FunctionSchema& schema = facts.op->schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  if (facts.is_literal && !knows(arguments[0].toTensor())) {
    attempt([&] { record_literal(arguments[0].toTensor()); });
    return run();
  }
  const bool literal = !boxes.from_data && gives_literals(facts, arguments);
  literals_vary_ |= literal && boxes.any;
  Sizing sizing = std::max(boxes.sizing, sizing_of(arguments));
  if (facts.is_query || facts.reads_data) {
    answer_call(facts, literal, boxes.from_data ? Sizing::ByData : sizing);
    return run();
  }
  reads_sizes_from_data_ = is_sized_by_data(facts, arguments);
  if (reads_sizes_from_data_) sizing = std::max(sizing, sizing_by_values(literal, literals_vary_));
  const auto decisive = facts.sizing_arguments(arguments);
  const Sizing of_results = decisive.size() < arguments.size() ? sizing_of(decisive) : sizing;
  is_overridden_ = is_handled_in_python(arguments);

  CallArguments call;
  bool fails_on_data = false;
  attempt([&] {
    catch_up();
    call = spell(*facts.op, boxes.any ? c10::ArrayRef(boxes.arguments) : arguments);
    if (facts.changes_shape && arguments[0].isTensor()) speculate_unique(arguments[0].toTensor());
    fails_on_data = anticipate(facts, arguments, sizing, boxes);
  });
  const c10::TensorImpl* first = first_tensor(arguments);
  const bool may_copy = first != nullptr && may_copy_first(facts, arguments, sizing, boxes.any);
  const Storage first_storage = may_copy ? storage_of(arguments[0].toTensor()) : nullptr;
  follow_sizes(facts, arguments, boxes, of_results);
  const bool was_reversible = !mutations_.irreversible;
  run_recorded(facts, fails_on_data, boxes.any ? Sizing::Varying : sizing, run);

  attempt([&] {
    const bool gave_first = gives_back(facts, stack, first);
    if (was_reversible && mutations_.irreversible)  // A custom operator has had effects.
      prepare_for_failure(facts.op->path(), /*can_take_back=*/false);
    if (!gave_first || may_copy || is_overridden_) {
      const c10::IValue result = as_one_value(torch::jit::last(stack, schema.returns().size()));
      Node* original = call.args.empty() ? nullptr : call.args[0].node();
      record_result(facts, std::move(call), result, of_results, may_copy);
      note_data_dims(facts, result);
      note_values(result, literal);
      if (may_copy) note_copy(result, first_storage, original);
    }
    fallible_ = false;
  });
}

/// Notes what a call will change and how it can fail. Says whether data can make it fail.
bool RealRecorder::anticipate(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                              Sizing sizing, const Boxes& boxes) {
  const bool can_take_back = !mutations_.irreversible;
  note_effects(facts, arguments);
  if (sizing == Sizing::ByData) note_may_fail(facts.op->path());
  const bool fails_on_data = fallible_ || boxes.from_data;
  fallible_ |= sizing == Sizing::Varying && !mutations_.irreversible;
  if (!is_overridden_ && sizing == Sizing::Fixed && !facts.may_fail(arguments) &&
      overlooks_unlikely_failure())
    return fails_on_data;
  if (boxes.any || !mutations_.is_empty()) prepare_for_failure(facts.op->path(), can_take_back);
  return fails_on_data;
}

/// For a call that copies its first argument at some sizes, and returns it at others.
void RealRecorder::note_copy(const c10::IValue& result, Storage source, Node* original) {
  if (!result.isTensor() || storage_of(result.toTensor()) == source) return;
  copies_[storage_of(result.toTensor())] = source;
  if (original != nullptr) twins_.emplace_back(node_of(result.toTensor()), original);
}

bool RealRecorder::is_sized_by_data(const OperatorFacts& facts,
                                    c10::ArrayRef<c10::IValue> arguments) const {
  return facts.is_sized_by_data(arguments) || (!facts.is_aten && host_.is_sized_by_data(*facts.op));
}

/// The program gets something other than tensors, and the graph holds what it makes of that.
void RealRecorder::answer_call(const OperatorFacts& facts, bool literal, Sizing sizing) {
  if (facts.reads_data && !literal) return host_.give_up(Reason::ReadsData, facts.op->path());
  if (facts.ignores_sizes) return;
  if (sizing == Sizing::ByData)
    return host_.give_up(Reason::ReadsDataDependentSize, facts.op->path());
  if (sizing == Sizing::Varying || (facts.reads_data && literals_vary_)) host_.fix_sizes();
}

/// The program may catch the error, and then the graph holds only as long as it would arise.
void RealRecorder::run_recorded(const OperatorFacts& facts, bool fails_on_data, Sizing sizing,
                                c10::function_ref<void()> run) {
  try {
    run();
  } catch (const c10::OutOfMemoryError&) {
    host_.give_up(Reason::CaughtOperatorError, facts.op->path());
    throw;
  } catch (...) {
    fallible_ = false;
    if (fails_on_data) {
      host_.give_up(Reason::CaughtOperatorError, facts.op->path());
    } else if (sizing != Sizing::Fixed) {
      host_.fix_sizes();
    }
    throw;
  }
}

void RealRecorder::record_result(const OperatorFacts& facts, CallArguments call,
                                 const c10::IValue& result, Sizing sizing, bool may_copy) {
  static const Operator& expect_count = Operator::named("fxx::expect_count");
  const bool count_varies = sizing != Sizing::Fixed && facts.counts_by_size;
  const bool rank_varies = sizing != Sizing::Fixed && facts.ranks_by_size;
  if (sizing == Sizing::ByData && (count_varies || rank_varies)) {
    if (rank_varies || !has_few_counts_ || !host_.may_speculate_on_data())
      throw Refusal(Reason::ReadsDataDependentSize, facts.op->path());
    note_speculation_on_data(facts.op->path());
  }
  Node* node = append(facts.op, std::move(call.args), std::move(call.kwargs));
  if (reads_sizes_from_data_) sized_by_data_.push_back(node);
  if (is_overridden_) overridden_.push_back(node);
  if (count_varies && result.isList())
    speculate(expect_count, {node, c10::IValue(std::ssize(result.toListRef()))});
  bind(node, result, sizing,
       may_copy || (sizing != Sizing::Fixed && !facts.op->schema().is_mutable()));
  if ((!facts.is_aten && !facts.communicates) || is_overridden_ || rank_varies)
    check_results(result, sizing);
}

/// `torch.tensor(...)` makes a new tensor each time, so the graph must not hand out its own.
void RealRecorder::record_literal(const at::Tensor& tensor) {
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  catch_up();
  bind(append(&copy, {add_input({tensor.clone()})}), tensor, Sizing::Fixed);
  note_values({tensor}, /*literal=*/true);
}

void RealRecorder::record(const Operator& op, const Stack& arguments, const at::Tensor& result) {
  catch_up();
  bind(append(&op, spell(arguments)), result, sizing_of(arguments));
}

void RealRecorder::record_opaque(Target target, const Stack& arguments, const c10::IValue& result,
                                 Sizing least) {
  forget_modes();
  origin_ = host_.origin();
  Arguments args = spell(arguments);
  const bool is_trusted = std::exchange(is_commit_next_, false);
  const Sizing sizing = is_trusted ? Sizing::Fixed : std::max(least, sizing_of(arguments));
  if (!is_trusted) prepare_for_failure("a call of Python", !mutations_.irreversible);
  bind(append(std::move(target), std::move(args)), result, sizing, sizing != Sizing::Fixed);
  note_values(result, /*literal=*/false);
  if (!is_trusted) check_results(result, sizing);
  fallible_ = false;
}

void RealRecorder::record_settings(c10::function_ref<void()> change) {
  catch_up();
  if (!settings_)
    settings_.emplace([this](const Operator& op, Arguments args) { append(&op, std::move(args)); });
  change();
  settings_->sync();
}

void RealRecorder::follow_requires_grad(const at::Tensor& tensor) {
  static const Operator& set = Operator::named("aten::requires_grad_");
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  if (found == bindings_.end() || found->second.requires_grad == tensor.requires_grad()) return;
  if (!tensor.is_leaf()) return;  // It is a view, and follows its base.
  speculate_unique(tensor);
  if (found->second.source) note_irreversible();
  record(set, {tensor, tensor.requires_grad()}, tensor);
}

void RealRecorder::note_effects(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) {
  // A peer would wait for a second call in vain, and what a handler calls goes unseen.
  const bool is_overridden = is_handled_in_python(arguments);
  if (facts.communicates || is_overridden) is_committed_ = mutations_.irreversible = true;
  if (facts.may_fail(arguments) && !facts.is_query) note_may_fail(facts.op->path());
  if (facts.is_random) note_draw(arguments);
  const auto written = facts.written(arguments);
  if (written.empty()) return;
  if (is_overridden) {  // It may hold any other tensor.
    if (!shown_.empty())
      throw Refusal(Reason::OutOfOrder, "a tensor that print, min or max has seen");
    return literals_.clear();
  }
  // A write that autograd records cannot be taken out of its history again.
  bool in_history = c10::GradMode::is_enabled() && facts.op->schema().is_mutable() &&
                    any_tensor_in(arguments, &at::Tensor::requires_grad);
  // Nor is a tangent saved with its tensor.
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  for_each_tensor(arguments, [&](const at::Tensor& t) { in_history |= t._fw_grad(0).defined(); });
  for (const size_t position : written) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      note_write(storage_of(tensor), !in_history && !facts.changes_shape);
    });
  }
}

void RealRecorder::note_fallible(std::string_view subject) {
  if (mutations_.irreversible) throw Refusal(Reason::CannotUndo, subject);
  fallible_ = true;
}

void RealRecorder::commit(std::string_view subject) {
  const bool was_irreversible = std::exchange(mutations_.irreversible, true);
  if (host_.would_notice_failure() && host_.would_handle_failure()) {
    mutations_.irreversible = was_irreversible;
    throw Refusal(Reason::CannotUndo, subject);
  }
  is_committed_ = has_committed_call_ = is_commit_next_ = true;
}

void RealRecorder::note_speculation_on_data(std::string_view subject) {
  note_fallible(subject);
  mutations_.speculates_on_data = true;
}

/// An optimizer makes its state between its first writes, and those fail only for want of memory.
bool RealRecorder::overlooks_unlikely_failure() {
  return has_committed_call_ && !host_.would_handle_failure();
}

/// Any node can fail, if only for want of memory. Saving tensors for that is wasted unless the
/// program would notice.
void RealRecorder::prepare_for_failure(std::string_view subject, bool can_take_back) {
  if (can_take_back) {
    fallible_ = fallible_ || host_.would_notice_failure();
    return;
  }
  fallible_ = false;
  if (host_.would_notice_failure()) throw Refusal(Reason::CannotUndo, subject);
}

void RealRecorder::note_write(Storage storage, bool reversible) {
  static const Operator& clone = Operator::named("aten::clone");
  if (const auto copy = copies_.find(storage); copy != copies_.end()) {
    const Storage original = copy->second;
    copies_.erase(copy);
    note_write(original, reversible);
  }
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
    mutations_.changes.emplace_back(static_cast<size_t>(input - inputs_.begin()));
    if (undo_ != nullptr) undo_->save(owner);
  }
  unwritten_.erase(found);
}

void RealRecorder::note_draw(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<at::Generator> generator;
  c10::Device device = c10::kCPU;
  for (const c10::IValue& value : arguments) {
    if (value.isGenerator()) generator = value.toGenerator();
    if (value.isDevice()) device = value.toDevice();
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
      device = value.toTensor().device();
  }
  if (device.is_meta()) return;
  const Mutations::Change change =
      generator ? *generator : at::globalContext().defaultGenerator(device);
  if (std::ranges::count(mutations_.changes, change) > 0) return;
  mutations_.changes.push_back(change);
  if (undo_ != nullptr) undo_->save(std::get<at::Generator>(change));
}

void RealRecorder::note_values(c10::ArrayRef<c10::IValue> tensors, bool literal) {
  if (!literal && literals_.empty()) return;
  for_each_tensor(tensors, [&](const at::Tensor& tensor) {
    if (literal) {
      literals_.insert(storage_of(tensor));
    } else {
      literals_.erase(storage_of(tensor));
    }
  });
}

/// The caller's modes are guarded, so each change can set its state outright and needs no exit.
void RealRecorder::catch_up() {
  origin_ = host_.origin();
  const size_t before = graph_.id_limit();
  modes_->sync();  // NOLINT(bugprone-unchecked-optional-access): the constructor sets it.
  if (graph_.id_limit() == before) return;
  mutations_.changes_modes = true;
  forget_modes();
}

void RealRecorder::forget_modes() {
  modes_.emplace(
      [this](const Operator& op, Arguments args) { return graph_.call(&op, std::move(args)); });
}

size_t RealRecorder::output(Node* node) {
  outputs_.emplace_back(node);
  return outputs_.size() - 1;
}

size_t RealRecorder::output_as_it_is(const at::Tensor& tensor) {
  const size_t position = output(tensor);
  shown_[storage_of(tensor)].push_back({tensor, position});
  return position;
}

void RealRecorder::freeze(const at::Tensor& tensor) {
  shown_[storage_of(tensor)].push_back({tensor});
}

void RealRecorder::finish() {
  stop();
  graph_.output(std::move(outputs_));
  for (Node* node = graph_.last(); node != graph_.root(); node = node->previous()) {
    if (node->uses().empty() && optional_.count(node) > 0) graph_.erase(*node);
  }
}

void RealRecorder::on_append(const Node& node) {
  if (mutations_.is_empty()) mutations_.first_change = node.id() + 1;
  if (fallible_) {
    mutations_.last_fallible = node.id();
    mutations_.changes_before_failure = mutations_.changes.size();
  }
}

std::optional<Argument> RealRecorder::leaf_argument(const c10::IValue& value) {
  if (accepts_boxes_) {
    const std::optional<Number> number = host_.unbox(value);
    if (number && number->node != nullptr) return number->node;
  }
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return Argument();
    if (!is_wrapped_number(tensor)) return node_of(tensor);
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    return c10::IValue(tensor.item());
  }
  if (value.isObject() || value.isStorage() || is_symbolic(value))
    throw Refusal(Reason::OpaqueObject, "an operator's " + value.tagKind());
  return std::nullopt;
}

Node* RealRecorder::node_of(const at::Tensor& tensor) {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  if (found == bindings_.end())
    throw Refusal(is_plain(tensor) ? Reason::UnknownObject : Reason::SpecialTensor, "a tensor");
  Binding& binding = found->second;
  if (binding.node == nullptr) binding.node = add_input({tensor, binding.source});
  return binding.node;
}

Node* RealRecorder::add_input(const Input& input) {
  inputs_.push_back(input);
  return last_input_ = graph_.placeholder(input.source ? "arg" : "constant", last_input_);
}

void RealRecorder::bind(Node* node, const c10::IValue& result, Sizing sizing, bool may_copy) {
  static const Operator& expect_same = Operator::named("fxx::expect_same");
  if (result.isList() || result.isTuple()) {
    unpack(node, result, [&](Node* element, const c10::IValue& item) {
      optional_.insert(element);
      bind(element, item, sizing, may_copy);
    });
  }
  if (!result.isTensor() || !result.toTensor().defined()) return;
  const at::Tensor& tensor = result.toTensor();
  if (has_python_dispatch(tensor) && sizing != Sizing::ByData) {
    // Its handler would be shown the nodes that read and check its sizes.
    if (std::exchange(sizing, Sizing::Fixed) == Sizing::Varying) host_.fix_sizes();
    may_copy = false;
  } else if (!is_plain(tensor)) {
    throw Refusal(Reason::SpecialTensor, "the result of " + qualified_name(node->target()));
  }
  // The program now has one object for both, so its uses cannot tell which of them they mean.
  if (may_copy && knows(tensor)) {
    mutations_.speculates_on_data |= sizing == Sizing::ByData;
    return speculate(expect_same, {node, node_of(tensor), c10::IValue(true)});
  }
  Binding& binding = bindings_
                         .emplace(tensor.unsafeGetTensorImpl(),
                                  Binding{decltype(Binding::pin)(tensor.getIntrusivePtr())})
                         .first->second;
  binding.node = node;
  binding.sizing = tensor.dim() > 0 ? sizing : Sizing::Fixed;
  binding.data_dims.set();
  binding.requires_grad = tensor.requires_grad();
  if (binding.requires_grad) trim_heap_after(tensor);
}

}  // namespace fxx
