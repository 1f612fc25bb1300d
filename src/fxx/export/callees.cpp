#include "fxx/export/callees.h"

#include <algorithm>
#include <array>

namespace fxx {

Callees::Role Callees::role_of(py::handle function) {
  static const py::handle classify = import_forever("fxx.export._replays", "role_of");
  constexpr auto kNames = std::to_array<std::string_view>(
      {"user", "output", "open", "message", "text", "harmless", "unknown"});
  auto known = roles_.find(function.ptr());
  if (known == roles_.end()) {
    const auto* name = std::ranges::find(kNames, classify(function).cast<std::string>());
    const auto role = static_cast<Role>(name - kNames.begin());
    known = roles_.emplace(function.ptr(), std::pair(borrow(function), role)).first;
  }
  return known->second.second;
}

void Callees::mute(Step& call) {
  static const py::handle open = import_forever("fxx.export._replays", "open_unwritten");
  const Step::Call parts = call.call();
  const Role role = role_of(parts.function);
  if (role == Role::Output) skip(call);
  if (role == Role::Open)
    call.set_callee(parts.self ? own(PyMethod_New(open.ptr(), parts.self.ptr())) : borrow(open));
}

void Callees::skip(Step& call) {
  static const py::handle do_nothing = import_forever("fxx.export._replays", "do_nothing");
  call.set_callee(borrow(do_nothing));
}

}  // namespace fxx
