// Python's operators and numeric functions, where tracked numbers or NumPy take part.
#pragma once

#include "fxx/python/compile/rules/rules.h"

namespace fxx::compile {

/// Makes an instruction call the function of `operator` that it stands for, if it may need
/// `compute`, and says whether it did.
bool delegate_instruction(RuleContext& context, Step& step);

/// Makes a call of a numeric function without pinning its arguments. Null if it has not made it.
py::object compute(RuleContext& context, const Call& call);

/// The handler for such a function.
template <Rule::Handler* kOtherwise = pure>
py::object numeric(RuleContext& context, Call& call, const Rule& rule) {
  py::object result = compute(context, call);
  return result ? result : kOtherwise(context, call, rule);
}

/// The only element of a tensor as a tracked number. Null if it cannot or need not be one.
py::object read_number(RuleContext& context, py::handle tensor);

/// Whether it is a tensor that indexes as an int does.
bool is_scalar_index(py::handle part);

/// `tensor[index]` or `tensor[index] = value`, right for any sizes. Null likewise.
py::object subscript_tensor(RuleContext& context, const Call& call);

}  // namespace fxx::compile
