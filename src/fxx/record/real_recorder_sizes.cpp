// The part of the recorder that lets sizes and numbers vary. No shape rule is involved: the graph
// reads sizes from its own tensors, and checks each decision that the program took on them.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/record/real_recorder.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/tensors.h"

namespace fxx {

Sizing RealRecorder::sizing_of(c10::ArrayRef<c10::IValue> values) const {
  Sizing sizing = Sizing::Fixed;
  for_each_tensor(values, [&](const at::Tensor& t) { sizing = std::max(sizing, sizing_of(t)); });
  return sizing;
}

Sizing RealRecorder::sizing_of(const at::Tensor& tensor) const {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  return found != bindings_.end() ? found->second.sizing : Sizing::Fixed;
}

DataDims RealRecorder::data_dims(const at::Tensor& tensor) const {
  if (sizing_of(tensor) != Sizing::ByData) return {};
  return bindings_.at(tensor.unsafeGetTensorImpl()).data_dims;
}

void RealRecorder::follow_sizes(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                                const Boxes& boxes, Sizing of_results) {
  guess_.reset();
  if (of_results != Sizing::ByData) return;
  has_few_counts_ = facts.counts_by_size && has_few_counts(facts, arguments);
  DataDimsGuess& guess = guess_.emplace();
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.layout() == c10::kStrided) guess.add_tensor(tensor.sizes(), data_dims(tensor));
  });
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!facts.is_sized_by(i) || !arguments[i].isIntList()) continue;
    for (const int64_t size : arguments[i].toDimVector()) guess.add_size(size, false);
  }
  for (const int64_t size : boxes.decided) guess.add_size(size, true);
}

void RealRecorder::note_data_dims(const OperatorFacts& facts, const c10::IValue& result) {
  if (!guess_) return;
  const DataDimsGuess& guess = *guess_;
  const bool lists_positions =
      Words("aten.nonzero.default aten.argwhere.default").contains(facts.op->path());
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
    if (found == bindings_.end() || (reads_sizes_from_data_ && !facts.is_aten)) return;
    DataDims& dims = found->second.data_dims;
    dims = guess.of_result(tensor.sizes());
    if (reads_sizes_from_data_) dims |= guess.of_selection(tensor.sizes());
    if (lists_positions) dims = 1;
  });
}

/// Whether the data is likely to leave only a few lengths for the list that the call gives.
bool RealRecorder::has_few_counts(const OperatorFacts& facts,
                                  c10::ArrayRef<c10::IValue> arguments) const {
  const c10::FunctionSchema& schema = facts.op->schema();
  if (schema.argumentIndexWithName("chunks")) return true;
  if (facts.op->path() != "aten.unbind.int") return false;
  const at::Tensor& self = arguments[0].toTensor();
  const int64_t dim = arguments[1].toInt() + (arguments[1].toInt() < 0 ? self.dim() : 0);
  return dim >= 0 && dim < self.dim() && is_likely_static(self, dim);
}

bool RealRecorder::is_likely_static(const at::Tensor& tensor, int64_t dim) const {
  const DataDims dims = data_dims(tensor);
  return dim < std::ssize(dims) && !dims[dim];
}

bool RealRecorder::is_input(const at::Tensor& tensor) const {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  return found != bindings_.end() && found->second.source && found->second.node != nullptr;
}

bool RealRecorder::is_as_declared(const at::Tensor& tensor) const {
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  return found != bindings_.end() && found->second.source &&
         (found->second.node == nullptr || found->second.node->opcode() == Opcode::Placeholder);
}

Node* RealRecorder::number_input(uint32_t source, const c10::Scalar& example) {
  Node* node = add_input({.source = source});
  node->value = Value(example);
  return node;
}

Node* RealRecorder::compute(Target function, Arguments operands, const c10::Scalar& example,
                            Failure failure) {
  if (failure == Failure::Likely && !mutations_.irreversible) fallible_ = true;
  const bool is_safe = failure == Failure::Impossible ||
                       (failure == Failure::Unlikely && overlooks_unlikely_failure());
  if (!is_safe && !mutations_.is_empty())
    prepare_for_failure("arithmetic", !mutations_.irreversible);
  origin_ = host_.origin();
  Node* node = append(std::move(function), std::move(operands));
  fallible_ = false;
  node->value = Value(example);
  if (failure == Failure::Impossible) optional_.insert(node);
  return node;
}

void RealRecorder::speculate(const Operator& check, Arguments args) {
  if (has_committed_call_ && host_.may_break())
    return host_.give_up(Reason::CannotUndo, "a decision on a size");
  if (mutations_.irreversible) return host_.fix_sizes();
  fallible_ = true;
  append(&check, std::move(args));
  fallible_ = false;
}

bool RealRecorder::speculate_truth(const at::Tensor& condition) {
  static const Operator& item = Operator::named("aten::item");
  static const Operator& expect = Operator::named("fxx::expect");
  note_speculation_on_data("a comparison");
  const CallPolicyGuard unrecorded(*this, CallPolicy::Ignore);
  const bool truth = condition.item().toBool();
  Node* node = compute(&item, {node_of(condition)}, truth, Failure::Likely);
  speculate(expect, {truth ? node : compute(Builtin::Not, {node}, true, Failure::Impossible)});
  return truth;
}

void RealRecorder::speculate_distinct(const at::Tensor& a, const at::Tensor& b) {
  static const Operator& expect_same = Operator::named("fxx::expect_same");
  if (!knows(a) || !knows(b) || has_python_dispatch(a) || has_python_dispatch(b) ||
      (is_as_declared(a) && is_as_declared(b)))
    return;
  speculate(expect_same, {node_of(a), node_of(b), c10::IValue(false)});
}

void RealRecorder::speculate_unique(const at::Tensor& tensor) {
  static const Operator& expect_same = Operator::named("fxx::expect_same");
  const auto found = bindings_.find(tensor.unsafeGetTensorImpl());
  if (found == bindings_.end()) return;
  const Node* node = found->second.node;
  const auto is_asked = [&](const auto& twins) {
    return twins.first == node || twins.second == node;
  };
  for (const auto& twins : twins_) {
    if (is_asked(twins)) speculate(expect_same, {twins.first, twins.second, c10::IValue(false)});
  }
  std::erase_if(twins_, is_asked);
}

void RealRecorder::set_sizing(const at::Tensor& tensor, Sizing sizing) {
  bindings_.at(tensor.unsafeGetTensorImpl()).sizing = sizing;
}

void RealRecorder::check_results(const c10::IValue& result, Sizing sizing) {
  static const Operator& check = Operator::named("aten::_assert_tensor_metadata");
  static const Operator& expect_rank = Operator::named("fxx::expect_rank");
  if (sizing == Sizing::ByData) return;
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    if (has_python_dispatch(tensor)) return;
    if (sizing == Sizing::Fixed) {
      append(&check, {node_of(tensor), argument(tensor.sizes()), {}, tensor.scalar_type()});
    } else {
      speculate(expect_rank, {node_of(tensor), c10::IValue(tensor.dim())});
    }
  });
}

c10::IValue RealRecorder::unboxed(const c10::IValue& value, bool is_size, Boxes& boxes) {
  if (value.isList() && !is_tensor_list(value)) {
    if (!value.isDoubleList() && std::ranges::none_of(value.toListRef(), is_symbolic)) return value;
    const bool holds_sizes = value.toList().elementType()->kind() == c10::TypeKind::SymIntType;
    c10::impl::GenericList list(holds_sizes ? c10::IntType::get() : value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(unboxed(item, is_size, boxes));
    return list;
  }
  const std::optional<Number> number = host_.unbox(value);
  if (!number) return value;
  boxes.any = true;
  boxes.from_data |= number->from_data;
  if (is_size)
    boxes.sizing = std::max(boxes.sizing, number->from_data ? Sizing::ByData : Sizing::Varying);
  if (is_size && number->from_data && !number->is_likely_static && number->value.isIntegral(false))
    boxes.decided.push_back(number->value.toLong());
  if (!value.isTensor()) return number->value;
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  return at::native::wrapped_scalar_tensor(number->value);
}

RealRecorder::Boxes RealRecorder::unbox(const OperatorFacts& facts, Stack& stack) {
  const size_t count = facts.op->schema().arguments().size();
  Boxes boxes{.arguments = torch::jit::last(stack, count).vec()};
  for (size_t i = 0; i < count; ++i)
    stack[stack.size() - count + i] = unboxed(boxes.arguments[i], facts.is_sized_by(i), boxes);
  if (!boxes.any) boxes.arguments.clear();
  return boxes;
}

}  // namespace fxx
