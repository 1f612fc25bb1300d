#include "fxx/python/convert/hooks.h"

#include <c10/util/Exception.h>

namespace fxx {
namespace {

/// Never freed, since statics are destroyed after the interpreter.
const Hooks* registered_hooks = nullptr;

}  // namespace

const Hooks& hooks() {
  TORCH_INTERNAL_ASSERT(registered_hooks != nullptr, "fxx is used before its import has ended");
  return *registered_hooks;
}

void register_hooks(const py::dict& by_name) {
#define FXX_TAKE(kind, name) by_name[#name].cast<py::kind>(),
  registered_hooks = new Hooks{FXX_HOOKS(FXX_TAKE)};
#undef FXX_TAKE
}

}  // namespace fxx
