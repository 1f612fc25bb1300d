#include "fxx/api/arguments.h"

#include <algorithm>

#include "fxx/api/ports.h"
#include "fxx/interpreter/input_check.h"

namespace fxx {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(Error::Kind::Input, parts...);
}

InputCheck::Mismatch mismatch(const InputCheck& check, const c10::IValue& value, const Port& port,
                              const Value& recorded) {
  if (port.kind != Port::Kind::Constant) return check.mismatch(value, recorded);
  if (same_constant(value, port.constant)) return {};
  return c10::str("is ", describe_boxed(value), ", but the program was exported with ",
                  describe_boxed(port.constant));
}

}  // namespace

Stack bind_arguments(const std::vector<Port>& ports, const Values& values,
                     const NamedValues& named) {
  if (named.empty() && values.size() == ports.size()) return values;
  for (const auto& [name, value] : named) {
    if (std::ranges::find(ports, name, &Port::name) == ports.end())
      reject("there is no input '", name, "'. The program takes ", list_ports(ports));
  }
  Stack arguments;
  auto next = values.begin();
  for (const Port& port : ports) {
    if (const auto found = named.find(port.name); found != named.end()) {
      arguments.push_back(found->second);
    } else if (port.kind == Port::Kind::Constant) {
      arguments.push_back(port.constant);
    } else if (next != values.end()) {
      arguments.push_back(*next++);
    } else {
      reject("the input '", port.name, "' is missing. The program takes ", list_ports(ports));
    }
  }
  if (next != values.end())
    reject("there are too many inputs. The program takes ", list_ports(ports));
  return arguments;
}

void check_arguments(const Program& program, const std::vector<Port>& ports, const Stack& arguments,
                     std::span<const at::Tensor> state) {
  InputCheck check(program.dimensions, program.sensitivity.strides);
  const auto recorded = [&](size_t i) -> const Value& {
    return program.inputs[state.size() + i].placeholder->value;
  };
  for (size_t i = 0; i < ports.size(); ++i) check.observe(arguments[i], recorded(i), ports[i].name);
  for (size_t i = 0; i < ports.size(); ++i) {
    if (const InputCheck::Mismatch reason = mismatch(check, arguments[i], ports[i], recorded(i)))
      reject("the input '", ports[i].name, "' ", *reason);
  }
  if (program.updates.empty()) return;
  Stack inputs(state.begin(), state.end());
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  if (const std::optional<std::string> shared = find_shared_update(program, inputs))
    reject(*shared);
}

}  // namespace fxx
