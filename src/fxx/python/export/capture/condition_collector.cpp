#include "fxx/python/export/capture/condition_collector.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "fxx/interpreter/conditions.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

bool may_be_one(const at::Tensor& a, const at::Tensor& b) {
  const auto may_equal = [](const c10::SymInt& x, const c10::SymInt& y) {
    return !known(x.sym_ne(y));
  };
  return a.options().type_equal(b.options()) &&
         std::ranges::equal(a.sym_sizes(), b.sym_sizes(), may_equal);
}

}  // namespace

ConditionCollector::ConditionCollector(Recorder& recorder)
    : recorder_(recorder),
      grad_mode_(c10::GradMode::is_enabled()),
      inference_mode_(c10::InferenceMode::is_enabled()) {}

void ConditionCollector::add_input(const at::Tensor& fake, const Node& placeholder,
                                   bool is_argument) {
  inputs_.emplace(fake.unsafeGetTensorImpl(), Input{fake, &placeholder, is_argument});
}

const ConditionCollector::Input* ConditionCollector::input_of(const at::Tensor& tensor) const {
  const auto found = inputs_.find(tensor.unsafeGetTensorImpl());
  return found != inputs_.end() ? &found->second : nullptr;
}

Condition& ConditionCollector::add(Condition condition) {
  const auto earlier = std::ranges::find_if(conditions_, [&](const Condition& other) {
    return other.asks_same(condition) ||
           (other.kind == condition.kind && other.kind == Condition::Kind::RequiresGrad);
  });
  if (earlier != conditions_.end()) return *earlier;
  if (condition.line.empty()) condition.line = recorder_.host().origin().user_line();
  return conditions_.emplace_back(std::move(condition));
}

void ConditionCollector::note(const Condition& question, const Stack& tensors) {
  switch (question.kind) {
    case Condition::Kind::GradMode:
    case Condition::Kind::InferenceMode: return note_mode(question.kind);
    case Condition::Kind::RequiresGrad:
      for (const c10::IValue& tensor : tensors) note_requires_grad(tensor.toTensor());
      return;
    case Condition::Kind::IsLeaf:
      for (const c10::IValue& tensor : tensors) note_leaf(tensor.toTensor());
      return;
    case Condition::Kind::SameTensor:
      if (tensors.size() == 1) return note_identity(tensors[0].toTensor());
      if (tensors.size() == 2) note_comparison(tensors[0].toTensor(), tensors[1].toTensor());
      return;
    case Condition::Kind::Attribute:
      for (const c10::IValue& tensor : tensors) note_attribute(question, tensor.toTensor());
      return;
    case Condition::Kind::Size: return;  // To ask was to branch.
    case Condition::Kind::Setting:
      if (recorder_.settings().has_changed(Setting::named(question.subjects.at(0)))) return;
      [[fallthrough]];
    case Condition::Kind::DefaultDtype: add(question).answer = present_answer(question);
  }
}

/// The caller has no say in a mode that the model has set itself.
void ConditionCollector::note_mode(Condition::Kind kind) {
  const bool is_grad = kind == Condition::Kind::GradMode;
  const Condition condition{kind, (is_grad ? grad_mode_ : inference_mode_) ? 1 : 0};
  if (present_answer(condition) == condition.answer &&
      !(is_grad && recorder_.modes().is_set(Mode::grad())))
    add(condition);
}

/// For a computed tensor, grad mode and the inputs that it came from decide.
void ConditionCollector::note_requires_grad(const at::Tensor& tensor) {
  const Input* input = input_of(tensor);
  if (!tensor.is_floating_point() && !tensor.is_complex()) return;
  std::vector<const Node*> pending = {input != nullptr ? input->placeholder
                                                       : recorder_.node_of(tensor)};
  if (input == nullptr) {
    add({Condition::Kind::GradMode, grad_mode_ ? 1 : 0});
    if (!grad_mode_ && !tensor.requires_grad()) return;
  }
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || !differentiated_.insert(node).second) continue;
    const TensorSpec* spec = node->value.tensor();
    if (node->value.number() != nullptr ||
        (spec != nullptr && c10::isIntegralType(spec->dtype, true)))
      continue;
    for (const Use& use : node->inputs()) pending.push_back(use.value);
    if (node->opcode() == Opcode::Placeholder)
      add({Condition::Kind::RequiresGrad}).subjects.push_back(node->name().str());
  }
}

void ConditionCollector::note_leaf(const at::Tensor& tensor) {
  note_requires_grad(tensor);
  if (const Input* input = input_of(tensor); input && input->is_argument && tensor.requires_grad())
    add({Condition::Kind::IsLeaf, tensor.is_leaf() ? 1 : 0, {input->placeholder->name().str()}});
}

void ConditionCollector::note_attribute(Condition question, const at::Tensor& tensor) {
  const Input* input = input_of(tensor);
  if (input == nullptr || !input->is_argument) return;
  question.subjects[0] = input->placeholder->name().str();
  add(std::move(question));
}

void ConditionCollector::note_identity(const at::Tensor& tensor) {
  if (is_fake(tensor)) recorder_.note_sharing(tensor);
  const Input* input = input_of(tensor);
  if (input == nullptr ||
      std::ranges::count(identified_, input->placeholder, &Input::placeholder) > 0)
    return;
  for (const Input& earlier : identified_) {
    if (earlier.is_argument || input->is_argument) note_comparison(earlier.fake, tensor);
  }
  identified_.push_back(*input);
}

void ConditionCollector::note_comparison(const at::Tensor& a, const at::Tensor& b) {
  if (!is_fake(a) || !is_fake(b)) return;
  if (a.is_same(b)) return recorder_.note_sharing(a);
  note_copy(a, b);
  note_copy(b, a);
  const Input* first = input_of(a);
  const Input* second = input_of(b);
  if (first == nullptr || second == nullptr || (!first->is_argument && !second->is_argument) ||
      !may_be_one(a, b))
    return;
  if (first->placeholder->id() > second->placeholder->id()) std::swap(first, second);
  add({Condition::Kind::SameTensor,
       0,
       {first->placeholder->name().str(), second->placeholder->name().str()}});
}

/// With other strides or dtypes, a conversion that has made a copy would return its input.
void ConditionCollector::note_copy(const at::Tensor& source, const at::Tensor& result) {
  const Node* node = recorder_.node_of(result);
  const Operator* op = node != nullptr ? operator_of(*node) : nullptr;
  if (op == nullptr || node->args().empty() || node->args()[0].node() != recorder_.node_of(source))
    return;
  const bool relays = op->path() == "aten.contiguous.default" || op->path().starts_with("aten.to.");
  if (source.dtype() != result.dtype()) {
    recorder_.sensitivity().autocast |= relays || op->path() == "aten.type_as.default";
  } else if (relays) {
    recorder_.sensitivity().strides = true;
    recorder_.keep_view_or_copy(*op, source, result);
  }
}

}  // namespace fxx
