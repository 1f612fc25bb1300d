// Strings that show tensors or tracked numbers, such as f"loss {loss:.3f}". They are made anew on
// each call. The program may join them, output them and keep them. Looking into one pins its
// numbers, or is a break if it shows a tensor.
#pragma once

#include "fxx/python/compile/rules/context.h"

namespace fxx::compile {

/// Makes a call if it gives such a string, and is null otherwise. Its arguments must be constants,
/// tensors, numbers and such strings, which tuples, lists and dicts may hold.
py::object defer_text(RuleContext& context, const Call& call);

/// Takes over an instruction that gives such a string, and says whether it did.
bool defer_instruction(RuleContext& context, Step& step);

}  // namespace fxx::compile
