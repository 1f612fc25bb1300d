#include "fxx/python/export/watch/callees.h"

#include <algorithm>
#include <array>

#include "fxx/python/convert/hooks.h"

namespace fxx {

Callees::Role Callees::role_of(py::handle function) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"user", "output", "open", "message", "text", "harmless", "unknown"});
  auto known = roles_.find(function.ptr());
  if (known == roles_.end()) {
    const auto* name =
        std::ranges::find(kNames, hooks().role_in_replay(function).cast<std::string>());
    const auto role = static_cast<Role>(name - kNames.begin());
    known = roles_.emplace(function.ptr(), std::pair(borrow(function), role)).first;
  }
  return known->second.second;
}

void Callees::mute(Step& call) {
  const py::handle open = hooks().open_unwritten;
  const Step::CallOperands parts = call.call();
  const Role role = role_of(parts.function);
  if (role == Role::Output) skip(call);
  if (role == Role::Open)
    call.set_callee(parts.self ? own(PyMethod_New(open.ptr(), parts.self.ptr())) : borrow(open));
}

void Callees::skip(Step& call) { call.set_callee(borrow(hooks().do_nothing)); }

}  // namespace fxx
