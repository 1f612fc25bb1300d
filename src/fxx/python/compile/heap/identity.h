// `is` and `id`, where a later call could have one object in the place of two, or the reverse.
#pragma once

#include "fxx/python/compile/rules/context.h"

namespace fxx::compile {

/// Whether guards have settled the answer already, told at a glance.
inline bool is_identity_settled(py::handle a, py::handle b) {
  return Py_TYPE(a.ptr()) != Py_TYPE(b.ptr()) || a.is_none() || PyBool_Check(a.ptr());
}

/// Makes later calls depend on the answer to `a is b`. Ask it of `Numbers::original`.
void guard_identity(RuleContext& context, py::handle a, py::handle b);

/// Likewise for the address of an object.
void guard_address(RuleContext& context, py::handle object);

}  // namespace fxx::compile
