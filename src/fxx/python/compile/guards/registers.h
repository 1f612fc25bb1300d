#pragma once

#include "fxx/python/cpython/continuation.h"

namespace fxx::compile {

/// Numbers the objects that one cached call finds or makes. The callee and its arguments come
/// first, or after a break the slots of the frames.
using Reg = uint32_t;

/// A register holds null for something that is missing.
using Registers = Slots;

}  // namespace fxx::compile
