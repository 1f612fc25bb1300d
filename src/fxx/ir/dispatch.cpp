#include "fxx/ir/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace fxx {

c10::IValue call_operator(std::string_view name, Stack arguments) {
  Operator::named(name).handle().callBoxed(arguments);
  if (arguments.size() > 1) return c10::ivalue::Tuple::create(std::move(arguments));
  return arguments.empty() ? c10::IValue() : std::move(arguments.front());
}

}  // namespace fxx
