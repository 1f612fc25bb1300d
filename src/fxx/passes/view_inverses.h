#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "fxx/ir/target.h"

namespace fxx {

/// What the first of `arguments` would be after writing `value` to a view of it. The view is the
/// `result` of `op` on the arguments, or else its `item`.
at::Tensor write_through(const Operator& op, const Stack& arguments, const c10::IValue& result,
                         std::optional<int64_t> item, const at::Tensor& value);

/// A view of `tensor` that can be viewed as `dtype`. Elements of another width need a last stride
/// of 1, which a computed tensor need not have where its last size is 1.
at::Tensor fit_for_view_as(const at::Tensor& tensor, at::ScalarType dtype);

}  // namespace fxx
