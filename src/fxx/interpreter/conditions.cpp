#include "fxx/interpreter/conditions.h"

#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "fxx/interpreter/size_formula.h"
#include "fxx/record/settings.h"

namespace fxx {
namespace {

using Kind = Condition::Kind;

/// The inputs of one call.
struct GivenInputs {
  std::span<const Program::Input> formals;
  c10::ArrayRef<c10::IValue> values;

  std::optional<size_t> find(const std::string& name) const {
    for (size_t i = 0; i < formals.size(); ++i) {
      if (formals[i].placeholder->name().str() == name) return i;
    }
    return std::nullopt;
  }
};

/// Each of these gives what the model asked, if it would now get another answer.
using Question = std::optional<std::string>;

Question changed_requires_grad(const Condition& condition, const GivenInputs& inputs) {
  for (size_t i = 0; i < inputs.values.size(); ++i) {
    const TensorSpec* spec = inputs.formals[i].placeholder->value.tensor();
    if (spec != nullptr && inputs.values[i].isTensor() &&
        inputs.values[i].toTensor().requires_grad() != spec->requires_grad &&
        std::ranges::count(condition.subjects, inputs.formals[i].placeholder->name().str()) > 0) {
      return c10::str("which tensors require gradients, and '", inputs.formals[i].path, "' then ",
                      spec->requires_grad ? "did" : "did not");
    }
  }
  return std::nullopt;
}

Question changed_identity(const Condition& condition, const GivenInputs& inputs) {
  const std::optional<size_t> a = inputs.find(condition.subjects.at(0));
  const std::optional<size_t> b = inputs.find(condition.subjects.at(1));
  const bool were_same = condition.answer != 0;
  if (!a || !b || inputs.values[*a].isSameIdentity(inputs.values[*b]) == were_same)
    return std::nullopt;
  return c10::str("whether '", inputs.formals[*a].path, "' and '", inputs.formals[*b].path,
                  "' are one tensor, and then they ", were_same ? "were" : "were not");
}

Question changed_leaf(const Condition& condition, const GivenInputs& inputs) {
  const std::optional<size_t> input = inputs.find(condition.subjects.at(0));
  const bool was_leaf = condition.answer != 0;
  if (!input || !inputs.values[*input].isTensor() ||
      inputs.values[*input].toTensor().is_leaf() == was_leaf)
    return std::nullopt;
  return c10::str("whether '", inputs.formals[*input].path, "' has a grad_fn, and then it had ",
                  was_leaf ? "none" : "one");
}

/// Other checks report a call for which there is no answer.
Question changed_size(const Condition& condition, const GivenInputs& inputs) {
  if (evaluate_formula(condition.subjects, inputs.formals, inputs.values) !=
      (condition.answer == 0))
    return std::nullopt;
  return "about a size, and these sizes would take the other branch";
}

Question changed_answer(const Condition& condition, const GivenInputs& inputs) {
  if (condition.kind == Kind::RequiresGrad) return changed_requires_grad(condition, inputs);
  if (condition.kind == Kind::SameTensor) return changed_identity(condition, inputs);
  if (condition.kind == Kind::IsLeaf) return changed_leaf(condition, inputs);
  if (condition.kind == Kind::Size) return changed_size(condition, inputs);
  if (condition.kind == Kind::Attribute) return std::nullopt;  // Only Python has attributes.
  if (present_answer(condition) == condition.answer) return std::nullopt;
  const char* state = condition.answer != 0 ? "on" : "off";
  switch (condition.kind) {
    case Kind::GradMode: return c10::str("for grad mode, which then was ", state);
    case Kind::InferenceMode: return c10::str("for inference mode, which then was ", state);
    case Kind::DefaultDtype: return "for the default dtype, which then was another";
    default: return c10::str("for the setting '", condition.subjects.at(0), "', which has changed");
  }
}

}  // namespace

int64_t present_answer(const Condition& condition) {
  switch (condition.kind) {
    case Kind::GradMode: return c10::GradMode::is_enabled() ? 1 : 0;
    case Kind::InferenceMode: return c10::InferenceMode::is_enabled() ? 1 : 0;
    case Kind::DefaultDtype: return static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
    default: return Setting::named(condition.subjects.at(0)).read();
  }
}

std::optional<std::string> find_unmet_condition(const Program& program,
                                                c10::ArrayRef<c10::IValue> values) {
  const GivenInputs inputs{std::span(program.inputs).last(values.size()), values};
  for (const Condition& condition : program.conditions) {
    if (const Question question = changed_answer(condition, inputs))
      return explain_unmet(condition, *question);
  }
  return std::nullopt;
}

std::string explain_unmet(const Condition& condition, std::string_view question) {
  return c10::str("while it was exported the model asked ", question,
                  ". The program holds only for that answer\n  ", condition.line,
                  "\nExport the model in the way that you will call it.");
}

bool any_variant(const Program& program, c10::function_ref<bool(const Program&)> test) {
  return test(program) || std::ranges::any_of(program.alternatives, test);
}

size_t select_variant(const Program& program, c10::ArrayRef<c10::IValue> values) {
  for (size_t i = 0; i <= program.alternatives.size() && !program.alternatives.empty(); ++i) {
    if (!find_unmet_condition(variant_of(program, i), values)) return i;
  }
  return 0;
}

Stack subjects_of(const Condition& condition, const Program& program,
                  c10::ArrayRef<c10::IValue> values) {
  const auto formals = std::span(program.inputs).last(values.size());
  const std::span names =
      std::span(condition.subjects)
          .first(condition.kind == Kind::Attribute ? 1 : condition.subjects.size());
  Stack subjects;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor() && std::ranges::count(names, formals[i].placeholder->name().str()) > 0)
      subjects.push_back(values[i]);
  }
  return subjects;
}

}  // namespace fxx
