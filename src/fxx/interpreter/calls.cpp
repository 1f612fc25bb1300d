#include "fxx/interpreter/calls.h"

#include "fxx/record/control_flow.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

struct Function : torch::CustomClassHolder {
  explicit Function(std::function<Stack(const Stack&)> function) : call(std::move(function)) {}
  std::function<Stack(const Stack&)> call;
};

/// The operands of a builtin are its last argument, and follow the function's own.
auto closure(const Stack& arguments, size_t position) {
  const auto* function = dynamic_cast<const Function*>(arguments[position].toCapsule().get());
  TORCH_CHECK(function != nullptr, "control flow needs a graph to call");
  return [function, operands = elements_of(arguments.back())](Stack values) {
    values.insert(values.end(), operands.begin(), operands.end());
    return function->call(values);
  };
}

Stack run_control_flow(Builtin builtin, const Stack& arguments) {
  if (builtin == Builtin::Cond)
    return cond(arguments[0], closure(arguments, 1), closure(arguments, 2));
  if (builtin == Builtin::Map)
    return map_rows(closure(arguments, 0), elements_of(arguments[1]).vec());
  return while_loop(closure(arguments, 0), closure(arguments, 1), elements_of(arguments[2]).vec());
}

c10::IValue call_builtin(Builtin builtin, const Stack& arguments) {
  TORCH_CHECK(arguments.size() == info(builtin).arity, info(builtin).function, " takes ",
              info(builtin).arity, " arguments, but got ", arguments.size());
  if (builtin == Builtin::GetItem) return elements_of(arguments[0]).at(arguments[1].toInt());
  if (is_control_flow(builtin))
    return c10::ivalue::Tuple::create(run_control_flow(builtin, arguments));
  return evaluate_symbolic(builtin, arguments.front().toScalar(), arguments.back().toScalar());
}

}  // namespace

c10::IValue call_function(const Target& target, Stack arguments) {
  if (const auto* builtin = std::get_if<Builtin>(&target)) return call_builtin(*builtin, arguments);
  if (const auto* op = std::get_if<const Operator*>(&target))
    return (*op)->call(std::move(arguments));
  return std::get<std::shared_ptr<const HostFunction>>(target)->call(std::move(arguments));
}

c10::IValue as_function(std::function<Stack(const Stack&)> function) {
  return c10::IValue::make_capsule(c10::make_intrusive<Function>(std::move(function)));
}

}  // namespace fxx
