// Generator objects, made and filled by hand. CPython lets no other frame stand still off the call
// stack, so they also house the frames of plain functions that are to be resumed.
#pragma once

#include <vector>

#include "fxx/python/cpython/frames.h"

namespace fxx {

/// A generator for `code` that has finished. Its stack has `kSpareSlots` more than the code needs.
py::object blank_generator(py::handle code);
constexpr int kSpareSlots = 2;
py::handle code_of_generator(py::handle generator);
Frame frame_of_generator(py::handle generator);

/// Gives a generator a new frame, and leaves it marked as finished. `slots` are the variables and
/// then the stack, and may be null.
void load_frame(py::handle generator, py::handle function, std::span<PyObject* const> slots);

/// All that a suspended generator holds: its position, its code, its function, the exception that
/// it handles, and its slots. Nothing for one that is running or has finished.
std::vector<py::object> generator_state(py::handle generator);
void set_generator_state(py::handle generator, std::span<PyObject* const> state);
constexpr size_t kFunctionInGeneratorState = 2;

}  // namespace fxx
