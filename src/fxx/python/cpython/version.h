// The CPython that fxx is being built for.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "fxx supports CPython 3.11 to 3.14, with the GIL"
#endif

namespace fxx {

constexpr bool kSince312 = PY_VERSION_HEX >= 0x030C0000;
constexpr bool kSince313 = PY_VERSION_HEX >= 0x030D0000;
constexpr bool kSince314 = PY_VERSION_HEX >= 0x030E0000;

}  // namespace fxx
