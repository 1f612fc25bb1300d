// Which numbers and sizes a capture should let vary. It compares what each path leads to with what
// earlier captures of the same function found there.
#pragma once

#include <c10/util/DimVector.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <optional>

#include "fxx/ir/target.h"
#include "fxx/python/cpython/python.h"

namespace fxx::compile {

/// Names the way to an object, in the same words for each capture.
struct Path {
  enum class Root : uint8_t {
    State,     ///< Something that outlives calls: a module, an optimizer, a closure, a global.
    Argument,  ///< Anything else that the caller gave, or that a variable leads to.
    Variable,  ///< Of a frame that a break interrupted.
    Result,    ///< Of the instruction at which it broke.
  };

  Path child(uint64_t step) const {
    return {c10::twang_mix64(hash + c10::twang_mix64(step)), std::min(root, Root::Argument)};
  }

  uint64_t hash = 0;
  Root root = Root::State;
};

/// A bit for each dimension.
using Dimensions = uint64_t;

class Profile {
 public:
  /// As the argument of `compile`.
  explicit Profile(std::optional<bool> dynamic) : dynamic_(dynamic) {}

  bool varies_from_the_start() const { return dynamic_ == true; }
  bool number_varies(Path path, py::handle number);
  /// Nothing if the strides stay as they are too.
  std::optional<Dimensions> varying_sizes(Path path, py::handle tensor);

  /// Custom operators whose results have had other sizes for the same sizes of their arguments.
  ska::flat_hash_set<const Operator*> sized_by_data;

 private:
  struct Number {
    uint64_t bits;
    bool varies = false;
  };
  struct Layout {
    c10::DimVector sizes;
    c10::DimVector strides;
    std::optional<Dimensions> varying;
  };

  std::optional<bool> dynamic_;
  ska::flat_hash_map<uint64_t, Number> numbers_;
  ska::flat_hash_map<uint64_t, Layout> layouts_;
};

/// Whether it is an exact float, or an exact int that fits 64 bits.
bool is_plain_number(py::handle object);
inline bool is_int(py::handle object) {
  return PyLong_CheckExact(object.ptr()) && is_plain_number(object);
}
uint64_t bits_of(py::handle number);

}  // namespace fxx::compile
