// A question about the sizes of a call, in a form that outlasts any graph: words in postfix order.
// `%ids.1` is a size of the placeholder `ids`, `%n` an integer input, `le` a builtin, and any other
// word a number. So `%ids.1 1 le` asks whether a length is at most 1.
#pragma once

#include <span>

#include "fxx/record/program.h"

namespace fxx {

struct Expr;

using SizeFormula = std::vector<std::string>;

/// Nothing if it is very long, or has a symbol that none of the `inputs` decides.
std::optional<SizeFormula> spell_formula(const Expr& question,
                                         std::span<const Program::Input> inputs);
bool is_well_formed(const SizeFormula& formula);

/// Nothing if `values`, which are those of the `inputs`, lack a size, or if the arithmetic fails.
std::optional<bool> evaluate_formula(const SizeFormula& formula,
                                     std::span<const Program::Input> inputs,
                                     c10::ArrayRef<c10::IValue> values);

/// The sizes of a tensor, or the one value of an integer.
Sizes sizes_of(const Program::Input& input);

}  // namespace fxx
