#pragma once

#include <bit>
#include <cstdint>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// A variable of a real frame, or an entry of its value stack. Before 3.14 it is a plain pointer.
/// Since then its low bits may mark a reference that is not counted, or a bare number: the position
/// that a handler will raise from. Outside of frames, a constant object stands for such a number.
class Slot {
 public:
  static constexpr uintptr_t kUncounted = kSince314 ? 1 : 0;
  static constexpr uintptr_t kNumber = 3;

  /// Null if it is empty.
  py::handle get() const {
    if (kSince314 && (bits_ & kNumber) == kNumber) return stand_in();
    return std::bit_cast<PyObject*>(bits_ & ~kUncounted);
  }
  /// Whether the object's reference count includes this slot.
  bool is_counted() const { return (bits_ & kUncounted) == 0; }

  /// For a slot that holds nothing yet.
  void fill(py::object value);
  /// Leaves it to be filled or abandoned.
  py::object take() const {
    return is_counted() ? py::reinterpret_steal<py::object>(get()) : borrow(get());
  }
  void replace(py::object value) {
    const py::object former = take();
    fill(std::move(value));
  }

 private:
  py::handle stand_in() const;

  uintptr_t bits_;
};

}  // namespace fxx
