// What a shape rule is. A rule makes the fake results of an operator, with eager's sizes, strides,
// dtypes and aliasing. It reads arguments by name, so that one rule serves a whole family.
//
// Composite operators need no rule: their kernels run on fake tensors and end in operators that
// have one. A rule for a composite is used only when its kernel reaches for data. A rule need not
// reject every bad call, since the real operator checks again.
#pragma once

#include <ATen/core/function_schema.h>

#include <map>
#include <span>
#include <string_view>

#include "fxx/ir/target.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"

namespace fxx {

class BoundCall {
 public:
  BoundCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments)
      : schema_(schema), arguments_(arguments) {}

  const c10::FunctionSchema& schema() const { return schema_; }
  c10::ArrayRef<c10::IValue> arguments() const { return arguments_; }

  /// None if the operator has no such argument.
  const c10::IValue& operator[](std::string_view name) const;

  const at::Tensor& self() const { return arguments_.front().toTensor(); }
  const at::Tensor& tensor(std::string_view name) const { return (*this)[name].toTensor(); }
  bool flag(std::string_view name) const { return get<bool>(name).value_or(false); }
  /// A list of sizes, or a single one. Empty for None.
  Sizes sizes(std::string_view name) const;
  /// A dimension of `self`, counted from the front.
  int64_t dim(std::string_view name) const;

  template <class T>
  std::optional<T> get(std::string_view name) const {
    const c10::IValue& value = (*this)[name];
    return value.isNone() ? std::nullopt : std::optional<T>(value.to<T>());
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> arguments_;
};

using Results = c10::SmallVector<c10::IValue, 4>;
using Rule = Results (*)(const BoundCall&);

struct RuleEntry {
  Rule rule;
  std::string_view operators;  ///< Names in `aten`, separated by spaces.
};
using Rules = std::span<const RuleEntry>;

Rules factory_rules();
Rules fourier_rules();
Rules indexing_rules();
Rules layer_rules();
Rules pointwise_rules();
Rules product_rules();
Rules reduction_rules();
Rules view_rules();

/// The rules of all those families, by names such as `aten::select.int`.
const std::map<std::string, Rule>& rules_by_name();

/// Gives only the sizes of an operator's first results, for calls with symbolic ones. It serves
/// where the kernel would need their values.
using SizeRule = std::vector<Sizes> (*)(const BoundCall&);
SizeRule find_size_rule(const Operator& op);

/// Null unless a call takes or may give a sparse or an MKL-DNN tensor.
Rule find_sparse_rule(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

/// How many windows a pooling fits along each of the last `spatial` dimensions.
Sizes pooled_sizes(const BoundCall& call, size_t spatial);

/// These two also serve every operator whose tags or schema put it in their family.
Results pointwise_rule(const BoundCall& call);
Results in_place_rule(const BoundCall& call);

/// Makes the fake results of a call by running PyTorch's own kernel for the meta device. This is
/// the last resort: many such kernels are slow Python, and the first imports sympy.
Stack run_meta_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
/// Likewise, by running the CPU's kernel on made-up data.
Stack run_trial(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// A new dense tensor on the device of `like`, and of its dtype unless one is given.
at::Tensor fresh(const at::Tensor& like, c10::SymIntArrayRef sizes,
                 std::optional<c10::ScalarType> dtype = std::nullopt,
                 c10::MemoryFormat format = c10::MemoryFormat::Contiguous);
at::Tensor fresh_strided(const at::Tensor& like, c10::SymIntArrayRef sizes, Sizes strides,
                         std::optional<c10::ScalarType> dtype = std::nullopt);

/// The memory format that a kernel would give a result computed from `tensor`.
c10::MemoryFormat suggested_format(const at::Tensor& tensor);

}  // namespace fxx
