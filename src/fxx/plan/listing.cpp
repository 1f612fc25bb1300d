
#include <sstream>

#include "fxx/plan/plan.h"

namespace fxx::plan {
namespace {

using kernels::Op;

std::string describe(const kernels::Elementwise& task) {
  std::string names;
  for (const auto& instruction : task.code) {
    if (instruction.op < Op::Constant || instruction.op > Op::Spread)
      names.append(" ").append(info(instruction.op).name);
  }
  return c10::str(names.empty() ? "copy " : "fused ", c10::multiply_integers(task.rows), " x ",
                  task.length, names.empty() ? "" : ":", names);
}

std::string describe(const kernels::Gemm& task) {
  std::string text = c10::str("product ", c10::multiply_integers(task.rows), " x ",
                              task.run_length * std::ssize(task.runs), " x ", task.columns);
  if (!task.batches.empty()) text += c10::str(", ", c10::multiply_integers(task.batches), " times");
  if (!task.weight_strides) text += ", packed";
  if (task.bias) text += ", bias";
  if (task.residual) text += ", residual";
  if (task.activation) text.append(", ").append(info(*task.activation).name);
  return text;
}

std::string describe(const kernels::Window& task) {
  constexpr std::array kNames = {"weighted", "max", "mean", "mean"};
  return c10::str("window ", task.height.taps, " x ", task.width.taps, ", ",
                  kNames.at(static_cast<size_t>(task.kind)));
}

std::string describe(const Int8Call& call) {
  return call.residual ? "int8 layer, packed, residual" : "int8 layer, packed";
}

std::string describe(const FallbackCall& call) { return "call " + qualified_name(call.target); }

}  // namespace

std::string Plan::str() const {
  std::ostringstream text;
  text << steps.size() - 1 << " steps on " << kernels::best().name << " kernels, in an arena of "
       << arena_bytes << " bytes";
  for (const Step& step : std::span(steps).first(steps.size() - 1)) {
    text << '\n'
         << step.node->name().str() << ": "
         << std::visit([](const auto& task) { return describe(task); }, step.task);
  }
  return text.str();
}

}  // namespace fxx::plan
