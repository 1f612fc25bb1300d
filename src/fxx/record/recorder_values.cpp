// How the recorder maps tensors and numbers to the nodes that stand for them.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// Like `example` in all that autograd can tell, too.
at::Tensor make_twin(const at::Tensor& example, c10::SymIntArrayRef sizes = {}) {
  if (!has_twin(example)) {
    refuse(Reason::UnsupportedTensor, "a nested, quantized or subclassed tensor");
  }
  at::Tensor twin = sizes.empty() ? fake_like(example) : fake_like(example, sizes);
  if (!example.is_leaf()) {
    const c10::AutoGradMode grad_mode(true);
    make_differentiable(twin.set_requires_grad(false));
  } else if (const at::Tensor& grad = example.grad(); grad.defined() && is_plain(grad)) {
    twin.mutable_grad() = sizes.empty() ? fake_like(grad) : fake_like(grad, sizes);
  }
  return twin;
}

void share_history(const at::Tensor& from, const at::Tensor& to) {
  namespace autograd = torch::autograd::impl;
  if (from.requires_grad()) autograd::set_gradient_edge(to, autograd::gradient_edge(from));
}

}  // namespace

Node* Recorder::add_state(std::string_view name, const at::Tensor& real) {
  const at::Tensor fake = stand_in(real);
  last_lifted_ = graph_.placeholder(name, last_lifted_);
  last_lifted_->value = Value(TensorSpec::of(fake));
  if (node_of(fake) == nullptr) bindings_.bind(fake, last_lifted_);  // Tied weights use the first.
  return last_lifted_;
}

at::Tensor Recorder::add_input(std::string_view name, const at::Tensor& example,
                               c10::SymIntArrayRef sizes) {
  at::Tensor fake = make_twin(example, sizes);
  pass_in(name, fake);
  return fake;
}

Node* Recorder::pass_in(std::string_view name, const c10::IValue& value, bool is_state) {
  Node* placeholder = graph_.placeholder(name, last_input_ != nullptr ? last_input_ : last_lifted_);
  (is_state ? last_lifted_ : last_input_) = placeholder;
  if (value.isTensor() && has_symbolic_shape(value.toTensor())) {
    // They are read at once, since the program may reshape the input later.
    origin_ = {};
    const Node* before = graph_.last();
    numbers_.bind_input_sizes(value.toTensor().sym_sizes(), placeholder);
    std::ranges::copy(Region::between(*before, *graph_.root()).nodes,
                      std::back_inserter(input_sizes_));
  }
  if (value.isTensor() || value.isScalar()) bind(placeholder, value);
  return placeholder;
}

at::Tensor Recorder::add_handle(const at::Tensor& fake) {
  at::Tensor handle = fake.variable_data();
  share_history(fake, handle);
  auto& entry = handles_[fake.unsafeGetTensorImpl()];
  if (!entry) entry = std::make_shared<std::vector<at::Tensor>>(1, fake);
  const auto all = entry;
  all->push_back(handle);
  handles_.emplace(handle.unsafeGetTensorImpl(), all);
  return handle;
}

void Recorder::update_handles(const Operator& op, const at::Tensor& written) {
  const auto found = handles_.find(written.unsafeGetTensorImpl());
  if (found == handles_.end()) return;
  for (const at::Tensor& other : *found->second) {
    if (other.is_same(written)) continue;
    if (written.is_leaf() && other.is_leaf()) {
      other.set_requires_grad(written.requires_grad());
    } else if (!other.requires_grad()) {
      share_history(written, other);
    }
    if (op.handle().hasTag(at::Tag::inplace_view) ||
        !std::ranges::equal(other.sym_sizes(), written.sym_sizes(), &c10::SymInt::is_same)) {
      other.unsafeGetTensorImpl()->set_sizes_and_strides(written.sym_sizes(), written.sym_strides(),
                                                         written.sym_storage_offset());
      bindings_.bind(other, node_of(written));
    }
  }
}

at::Tensor Recorder::wrap(const c10::Scalar& number) {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  at::Tensor dummy = at::native::wrapped_scalar_tensor(Symbolic::of(number).expr()->typical);
  wrapped_.emplace(dummy.unsafeGetTensorImpl(), std::pair(dummy, number));
  return dummy;
}

c10::Scalar Recorder::unwrap(const at::Tensor& wrapped) {
  if (const std::optional<c10::Scalar> number = symbolic_number(wrapped)) return *number;
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  return wrapped.item();
}

std::optional<c10::Scalar> Recorder::symbolic_number(const at::Tensor& wrapped) {
  const auto found = wrapped_.find(wrapped.unsafeGetTensorImpl());
  return found != wrapped_.end() ? found->second.second : host_.symbolic_number(wrapped);
}

at::Tensor Recorder::stand_in(const at::Tensor& real) {
  if (is_fake(real)) return real;
  auto found = twins_.find(real.unsafeGetTensorImpl());
  if (found == twins_.end()) {
    const Twin twin{real, make_twin(real)};
    twins_.emplace(twin.fake.unsafeGetTensorImpl(), twin);
    found = twins_.emplace(real.unsafeGetTensorImpl(), twin).first;
  }
  return found->second.fake;
}

Node* Recorder::lift(const at::Tensor& real, bool literal) {
  last_lifted_ = host_.lift_constant(real, literal, [this](std::string_view name) {
    return graph_.placeholder(name, last_lifted_);
  });
  last_lifted_->value = Value(TensorSpec::of(real));
  return last_lifted_;
}

std::optional<at::Tensor> Recorder::literal_value(const at::Tensor& tensor) {
  static const Operator& clone = Operator::named("aten::clone");
  if (!is_fake(tensor) || !literals_.all_known({tensor})) return std::nullopt;
  return literals_.evaluate(clone, {tensor, c10::IValue()}).front().toTensor();
}

std::optional<Argument> Recorder::leaf_argument(const c10::IValue& value) {
  if (value.isTensor()) return tensor_argument(value.toTensor());
  if (is_symbolic(value)) return numbers_.argument(value.toScalar());
  return std::nullopt;
}

Argument Recorder::tensor_argument(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (is_wrapped_number(tensor) && !is_fake(tensor)) return argument(unwrap(tensor));
  const at::Tensor fake = stand_in(tensor);
  if (Node* node = node_of(fake)) return node;
  const auto twin = twins_.find(fake.unsafeGetTensorImpl());
  if (twin == twins_.end()) host_.refuse_foreign_tensor();
  Node* placeholder = lift(at::Tensor(twin->second.real), /*literal=*/false);
  bindings_.bind(fake, placeholder);
  return placeholder;
}

void Recorder::bind(Node* node, const c10::IValue& result) {
  if (result.isTensor()) {
    const at::Tensor& fake = result.toTensor();
    if (!fake.defined()) return;
    node->value = Value(TensorSpec::of(fake));
    bindings_.bind(fake, node);
    if (!has_symbolic_shape(fake)) return;
    numbers_.bind_sizes(fake.sym_sizes(), node);
    take_examples(*node, result);
  } else if (result.isScalar()) {
    node->value = Value(result.toScalar());
    if (!result.toScalar().isSymbolic()) return;
    numbers_.bind(result.toScalar(), node);
    take_examples(*node, result);
  } else if (result.isList() || result.isTuple()) {
    std::vector<Value> values;
    unpack(node, result, [&](Node* element, const c10::IValue& item) {
      bind(element, item);
      values.push_back(element->value);
    });
    node->value = Value(std::move(values));
  }
}

/// With real values at hand, the program may decide on numbers that come from data.
void Recorder::take_examples(const Node& node, const c10::IValue& result) {
  if (!host_.has_real_values() || subgraph_depth_ > 0) return;
  const auto take = [&](const Expr* expr, const auto& read) {
    if (expr == nullptr || !expr->is_symbol() || expr->example) return;
    const std::optional<c10::IValue> real = host_.real_value(node);
    if (!real) return;
    pool_->set_example(expr, read(*real));
    from_real_values_.push_back(expr);
  };
  if (!result.isTensor())
    return take(Symbolic::of(result.toScalar()).expr(), [](auto& real) { return real.toScalar(); });
  for (int64_t d = 0; d < result.toTensor().dim(); ++d) {
    take(expr_of(result.toTensor().sym_size(d)),
         [&](auto& real) { return real.toTensor().size(d); });
  }
}

}  // namespace fxx
