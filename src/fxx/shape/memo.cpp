#include "fxx/shape/memo.h"

#include <ATen/core/function_schema.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <bit>

#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool is_new_tensor(const Stack& results, c10::ArrayRef<c10::IValue> arguments) {
  if (results.size() != 1 || !results[0].isTensor()) return false;
  const at::Tensor& result = results[0].toTensor();
  return is_fake(result) && !result.is_conj() && !result.is_neg() &&
         !(result.requires_grad() && result.is_leaf()) &&
         !any_tensor_in(arguments, [&](auto& t) { return storage_of(t) == storage_of(result); });
}

}  // namespace

Stack ShapeMemo::results(const Operator& op, c10::DispatchKeySet keys,
                         c10::ArrayRef<c10::IValue> arguments, c10::function_ref<Stack()> infer) {
  const std::vector<c10::Argument>& returns = op.schema().returns();
  if (returns.size() != 1 || returns[0].alias_info() != nullptr ||
      !op.path().starts_with("aten.") ||
      !c10::impl::tls_is_dispatch_keyset_excluded(c10::autocast_dispatch_keyset)) {
    return infer();
  }
  key_.clear();
  append(std::bit_cast<intptr_t>(&op));
  append(std::bit_cast<int64_t>(keys.raw_repr()));
  append(c10::GradMode::is_enabled() ? 1L : 0L);
  if (!std::ranges::all_of(arguments, [&](const c10::IValue& v) { return describe(v); })) {
    return infer();
  }
  if (const auto known = known_.find(key_); known != known_.end()) {
    return {make_result(*known->second)};
  }
  const size_t symbols = pool_.symbol_count();
  Stack results = infer();
  if (pool_.symbol_count() == symbols && is_new_tensor(results, arguments)) {
    known_.emplace(key_, std::make_unique<TensorSpec>(TensorSpec::of(results[0].toTensor())));
  }
  return results;
}

at::Tensor ShapeMemo::make_result(const TensorSpec& spec) {
  at::Tensor result = make_fake(spec);
  if (!spec.requires_grad) return result;
  if (!history_.defined()) {
    history_ = make_fake({{}, {}, 0, c10::kFloat, c10::kCPU});
    make_differentiable(history_);
  }
  namespace autograd = torch::autograd::impl;
  autograd::set_gradient_edge(result.set_requires_grad(false), autograd::gradient_edge(history_));
  return result;
}

/// Adds a value to the key, or returns false if it cannot be told from others.
bool ShapeMemo::describe(const c10::IValue& value) {
  if (value.isTensor()) return describe(value.toTensor());
  if (value.isList()) {
    key_ += '[';
    const bool whole = std::ranges::all_of(value.toListRef(), [&](auto& v) { return describe(v); });
    key_ += ']';
    return whole;
  }
  if (value.isInt() || value.isDouble()) {
    key_ += value.isInt() ? 'i' : 'f';
    append(value.isInt() ? value.toInt() : std::bit_cast<int64_t>(value.toDouble()));
    return true;
  }
  if (value.isSymInt()) {
    append(value.toSymInt());
    return true;
  }
  if (value.isString()) {
    key_ += 's';
    append(std::ssize(value.toStringView()));
    key_ += value.toStringView();
    return true;
  }
  key_ += value.isBool() ? (value.toBool() ? 'T' : 'F') : 'N';
  return value.isBool() || value.isNone();
}

bool ShapeMemo::describe(const at::Tensor& tensor) {
  key_ += tensor.defined() ? 't' : 'N';
  if (!tensor.defined()) return true;
  if (is_formatted(tensor) || tensor._fw_grad(/*level=*/0).defined()) return false;
  key_ +=
      {static_cast<char>(tensor.scalar_type()),      static_cast<char>(tensor.get_device()),
       static_cast<char>(tensor.requires_grad()),    static_cast<char>(tensor.dim()),
       static_cast<char>(is_wrapped_number(tensor)), static_cast<char>(has_symbolic_shape(tensor))};
  append(std::bit_cast<int64_t>(tensor.key_set().raw_repr()));
  if (has_symbolic_shape(tensor)) {
    for (const c10::SymInt& size : tensor.sym_sizes()) append(size);
    for (const c10::SymInt& stride : tensor.sym_strides()) append(stride);
    return true;
  }
  for (const c10::IntArrayRef numbers : {tensor.sizes(), tensor.strides()}) {
    key_.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  }
  return true;
}

void ShapeMemo::append(const c10::SymInt& number) {
  const Expr* expr = expr_of(number);
  key_ += expr != nullptr ? 'e' : 'i';
  append(expr != nullptr ? static_cast<int64_t>(expr->id) : typical(number));
}

void ShapeMemo::append(int64_t word) {
  key_.append(reinterpret_cast<const char*>(&word), sizeof word);
}

}  // namespace fxx
