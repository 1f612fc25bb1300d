#pragma once

#include "fxx/cpython/python.h"

namespace fxx {

inline bool has_other_threads() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) != nullptr;
}

}  // namespace fxx
