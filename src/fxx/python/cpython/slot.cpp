#include "fxx/python/cpython/slot.h"

#include <c10/util/flat_hash_map.h>

#include "fxx/python/cpython/internals.h"

namespace fxx {
namespace {

/// They are not ints, which the engine may swap for tracked copies.
struct StandIns {
  ska::flat_hash_map<uintptr_t, PyObject*> objects;
  ska::flat_hash_map<const PyObject*, uintptr_t> bits;
};

StandIns& stand_ins() {
  static StandIns known;
  return known;
}

}  // namespace

py::handle Slot::stand_in() const {
  PyObject*& object = stand_ins().objects[bits_];
  if (object == nullptr) {
    object = py::bytes(reinterpret_cast<const char*>(&bits_), sizeof bits_).release().ptr();
    stand_ins().bits.emplace(object, bits_);
  }
  return object;
}

void Slot::fill(py::object value) {
  if (kSince314 && value && PyBytes_CheckExact(value.ptr())) {
    if (const auto found = stand_ins().bits.find(value.ptr()); found != stand_ins().bits.end()) {
      bits_ = found->second;
      return;
    }
  }
  bits_ = std::bit_cast<uintptr_t>(internals::reference_to(value.release().ptr()));
}

}  // namespace fxx
