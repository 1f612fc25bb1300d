// Nested containers of tensors. Tuples, lists, dicts and named tuples are handled here, other types
// through what they registered with `torch.utils._pytree`, plain objects by their attributes, and
// tensor subclasses by `__tensor_flatten__`.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "fxx/python/cpython/python.h"

namespace fxx {

using Leaves = std::vector<py::object>;

Leaves to_leaves(c10::ArrayRef<c10::IValue> values);
std::vector<c10::IValue> to_values(std::span<const py::object> leaves);

/// A call's arguments do not fit the program.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The shape of a tree without its leaves.
class TreeSpec {
 public:
  enum class Subclasses : uint8_t { Unwrapped, Whole };

  /// `path` is how a user would write the tree, as in `batch`. A leaf's is like `batch['ids'][0]`.
  static TreeSpec flatten(py::handle tree, std::string path, Leaves& leaves,
                          Subclasses subclasses = Subclasses::Unwrapped);

  /// Collects the leaves of a tree of this shape, or throws an InputError. The keys of a plain
  /// dict may come in any order.
  void match(py::handle tree, Leaves& leaves) const;

  /// Takes the leaves that it needs from the front of `leaves`.
  py::object unflatten(std::span<const py::object>& leaves) const;
  py::object rebuild(c10::ArrayRef<c10::IValue> values) const;

  /// Spreads a tree of annotations over the leaves. None stands for a whole subtree, a list or a
  /// tuple gives the children in order, and a dict gives some of them by key.
  void distribute(py::handle given_annotations, Leaves& leaves) const;

  /// None for a leaf, and otherwise `(type, context, children)`.
  py::object describe() const;
  static TreeSpec described_by(py::handle description, std::string path);

  const std::string& path() const { return path_; }
  void append_leaf_paths(std::vector<std::string>& paths) const;
  bool has_subclass() const;

 private:
  enum class Kind : uint8_t {
    Leaf,
    Sequence,
    NamedTuple,
    Dict,
    Registered,
    Object,
    Record,
    Subclass
  };

  static TreeSpec flatten(py::handle tree, std::string path, Leaves& leaves, Subclasses subclasses,
                          int depth);
  void set_type(py::handle type);
  std::string label(size_t child) const;
  py::list children_of(py::handle tree) const;

  Kind kind_ = Kind::Leaf;
  std::string path_;
  py::object type_;
  /// The keys of a dict, or what a registered type keeps besides children. For an object, a
  /// record or a subclass it is a tuple that starts with the keys.
  py::object context_;
  py::object definition_;  ///< Of a registered type.
  std::vector<TreeSpec> children_;
};

}  // namespace fxx
