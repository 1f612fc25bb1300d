// Python's operators and numeric functions, where tracked numbers or NumPy take part.
#pragma once

#include "fxx/compile/rules.h"

namespace fxx::compile {

/// Makes an instruction call the function of `operator` that it stands for, if it may need
/// `compute`, and says whether it did.
bool delegate_instruction(Engine& engine, Step& step);

/// Makes a call of a numeric function without pinning its arguments. Null if it has not made it.
py::object compute(Engine& engine, const Call& call);

/// The handler for such a function.
template <Rule::Handler* kOtherwise = pure>
py::object numeric(Engine& engine, Call& call, const Rule& rule) {
  py::object result = compute(engine, call);
  return result ? result : kOtherwise(engine, call, rule);
}

/// The only element of a tensor as a tracked number. Null if it cannot or need not be one.
py::object read_number(Engine& engine, py::handle tensor);

/// `tensor[index]` or `tensor[index] = value`, right for any sizes. Null likewise.
py::object subscript_tensor(Engine& engine, const Call& call);

}  // namespace fxx::compile
