// NumPy's pure functions become opaque nodes, which call NumPy each time the graph runs. Arrays and
// the scalars that come from them stay in registers, and the program may only pass them on.
#pragma once

#include "fxx/python/compile/rules/rules.h"

namespace fxx::compile {

/// Whether it is an array, or a scalar that a node computes.
bool is_numpy_data(const RuleContext& context, py::handle value);

/// A function of NumPy's, or one that converts between arrays and tensors.
Rule::Handler call_numpy;
/// An operator or a builtin with such an operand. Null if it has not made the call.
py::object compute_with_numpy(RuleContext& context, const Call& call);
/// Takes over an instruction that reads an array's shape or the like, and says whether it did.
bool delegate_array_attribute(RuleContext& context, Step& step);

}  // namespace fxx::compile
