// How a module is called: the containers around the leaves of its arguments and of its result.
#pragma once

#include "fxx/python/convert/pytree.h"

namespace fxx {

/// The names that `forward` gives to positional arguments.
struct PositionalNames {
  static PositionalNames of(py::handle module);

  std::vector<std::string> named;
  std::string rest = "args";  ///< Of `*args`.

  std::string at(size_t index) const {
    return index < named.size() ? named[index]
                                : rest + '[' + std::to_string(index - named.size()) + ']';
  }
};

struct Signature {
  /// What a leaf of the arguments was.
  struct Leaf {
    std::string path;
    py::object type;
    py::object constant;  ///< The value that it must have, if it may not vary.
  };

  /// Takes the shape of a call, and gives its leaves.
  Leaves learn(py::handle module, const py::tuple& args, const py::dict& kwargs);
  /// The leaves of a call, or an InputError. Any argument may come by position or by name.
  /// Constants are checked, and tensors are left to the caller.
  Leaves bind(const py::tuple& args, const py::dict& kwargs) const;
  Leaves match(const py::tuple& args, const py::dict& kwargs) const;
  /// It passes over a null value.
  void check(std::span<const py::object> values) const;
  std::pair<py::tuple, py::dict> unbind(std::span<const py::object> values) const;

  /// `(names, positional_count, arguments, output)`, with trees as `TreeSpec` describes them.
  py::tuple describe() const;
  /// Its leaves are taken to be tensors.
  static Signature described_by(py::handle description);

  PositionalNames positional;
  size_t positional_count = 0;
  std::vector<TreeSpec> arguments;  ///< Each has its parameter's name as its path.
  std::vector<Leaf> leaves;
  TreeSpec output;
};

/// A file has the `repr` of such an argument.
bool is_enum(py::handle value);
/// As in `3` or `a list`.
std::string describe_value(py::handle value);
[[noreturn]] void refuse_leaf(py::handle leaf, const std::string& path);

}  // namespace fxx
