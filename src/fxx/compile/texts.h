// Strings that show the values of tensors, such as f"loss {loss:.3f}". The epilogue makes them anew
// on each call. The program may join them, output them and keep them, but not look into them.
#pragma once

#include "fxx/compile/engine.h"

namespace fxx::compile {

/// Whether the values are constants, tensors and such strings, and not constants alone. Tuples,
/// lists and dicts may hold them.
bool would_show_tensors(Engine& engine, std::span<const py::object> values);

/// Makes a call that gives such a string.
py::object defer_text(Engine& engine, const Call& call);

/// Takes over an instruction that gives such a string, and says whether it did.
bool defer_instruction(Engine& engine, Stepper& stepper, Step& step);

}  // namespace fxx::compile
