// Whether a call would give the model the answers that it got when it was recorded.
#pragma once

#include "fxx/record/program.h"

namespace fxx {

/// The answer on this thread to a question that is about no input.
int64_t present_answer(const Condition& condition);

/// Why a call does not meet the program's conditions, or nothing. `values` are those of its last
/// inputs, and conditions on the others pass.
std::optional<std::string> find_unmet_condition(const Program& program,
                                                c10::ArrayRef<c10::IValue> values);

/// 0 is the program itself, and its alternatives follow.
inline const Program& variant_of(const Program& program, size_t index) {
  return index == 0 ? program : program.alternatives.at(index - 1);
}
const Program& variant_of(Program&& program, size_t index) = delete;
bool any_variant(const Program& program, c10::function_ref<bool(const Program&)> test);
/// The first whose conditions a call meets, or else 0.
size_t select_variant(const Program& program, c10::ArrayRef<c10::IValue> values);

/// The tensors among `values` that a condition is about.
Stack subjects_of(const Condition& condition, const Program& program,
                  c10::ArrayRef<c10::IValue> values);

std::string explain_unmet(const Condition& condition, std::string_view question);

}  // namespace fxx
