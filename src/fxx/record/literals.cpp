#include "fxx/record/literals.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "fxx/ops/traits.h"
#include "fxx/record/graph_builder.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

// Asking for one value computes all that are queued, so large ones stay out of the queue.
constexpr int64_t kMaxElements = 1 << 16;

bool is_repeatable(const Operator& op) {
  const bool autocast = !c10::impl::tls_is_dispatch_keyset_excluded(c10::autocast_dispatch_keyset);
  return op.path().starts_with("aten.") && !has_trait(op, Trait::GivesUnset) &&
         !op.schema().returns().empty() && !op.handle().hasTag(at::Tag::nondeterministic_seeded) &&
         !autocast;
}

bool are_small(const Stack& results) {
  return std::ranges::none_of(results, is_symbolic) &&
         !any_tensor_in(results, [](const at::Tensor& tensor) {
           return tensor.is_meta() || has_symbolic_shape(tensor) || tensor.numel() > kMaxElements;
         });
}

}  // namespace

bool Literals::all_known(c10::ArrayRef<c10::IValue> values) const {
  return std::ranges::all_of(values, [&](const c10::IValue& value) {
    if (value.isList()) return all_known(value.toListRef());
    if (!value.isTensor()) return !is_symbolic(value);
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !is_fake(tensor)) return true;
    return known_.count(storage_of(tensor)) > 0;
  });
}

void Literals::observe(const Operator& op, const Stack& arguments, const Stack& results) {
  if (all_known(arguments) && is_repeatable(op) && are_small(results)) {
    for_each_tensor(results, [&](const at::Tensor& tensor) { known_.insert(storage_of(tensor)); });
    calls_.push_back({&op, to_tokens(arguments), to_tokens(results)});
    return;
  }
  if (known_.empty()) return;
  // A result may be a view that we could not compute, and that is written to later.
  const auto forget_one = [&](const at::Tensor& tensor) { forget(tensor); };
  for_each_tensor(results, forget_one);
  for_each_written(op, arguments, forget_one);
}

void Literals::forget(const at::Tensor& tensor) { known_.erase(storage_of(tensor)); }

Stack Literals::to_tokens(c10::ArrayRef<c10::IValue> values) {
  const auto token_for = [&](const at::Tensor& tensor) {
    if (!is_fake(tensor)) return tensor;
    at::Tensor& token = tokens_[tensor.unsafeGetTensorImpl()];
    if (!token.defined()) token = fake_view(tensor, {}, {}, 0);
    return token;
  };
  Stack tokens;
  for (const c10::IValue& value : values) tokens.push_back(map_tensors(value, token_for));
  return tokens;
}

Stack Literals::call_on_values(const Operator& op, const Stack& tokens) const {
  const auto value_of = [&](const at::Tensor& tensor) {
    return is_fake(tensor) ? values_.at(tensor.unsafeGetTensorImpl()) : tensor;
  };
  Stack stack;
  for (const c10::IValue& token : tokens) stack.push_back(map_tensors(token, value_of));
  op.handle().callBoxed(stack);
  return stack;
}

Stack Literals::evaluate(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const c10::NoGradGuard no_grad;
  for (; evaluated_ < calls_.size(); ++evaluated_) {
    const Pending& call = calls_[evaluated_];
    const std::vector<at::Tensor> values = tensors_in(call_on_values(*call.op, call.arguments));
    size_t next = 0;
    for_each_tensor(call.results, [&](const at::Tensor& fake) {
      values_[fake.unsafeGetTensorImpl()] = values.at(next++);
    });
  }
  return call_on_values(op, to_tokens(arguments));
}

}  // namespace fxx
