#include "fxx/export/pytree.h"

namespace fxx {
namespace {

constexpr int kMaxDepth = 100;

py::object registered_definition(py::handle type) {
  static const py::handle registry = import_forever("torch.utils._pytree", "SUPPORTED_NODES");
  return borrow(PyDict_GetItem(registry.ptr(), type.ptr()));
}

bool is_plain_sequence(py::handle tree) {
  static const py::handle size = import_forever("torch", "Size");
  return PyTuple_CheckExact(tree.ptr()) || PyList_CheckExact(tree.ptr()) || is_instance(tree, size);
}

py::list as_list(py::handle iterable) { return own<py::list>(PySequence_List(iterable.ptr())); }

std::string type_name(py::handle type) { return py::str(type.attr("__name__")); }

std::string text(py::handle object) { return py::repr(object); }

}  // namespace

TreeSpec TreeSpec::flatten(py::handle tree, std::string path, Leaves& leaves) {
  return flatten(tree, std::move(path), leaves, 0);
}

TreeSpec TreeSpec::flatten(py::handle tree, std::string path, Leaves& leaves, int depth) {
  if (depth > kMaxDepth) {
    throw py::value_error("'" + path.substr(0, path.find_first_of("[.")) +
                          "' contains itself, or is nested more than 100 levels deep");
  }
  TreeSpec spec;
  spec.path_ = std::move(path);
  spec.type_ = borrow(py::type::handle_of(tree));
  std::vector<std::string> labels;
  if (is_plain_sequence(tree)) {
    spec.kind_ = Kind::Sequence;
  } else if (PyDict_CheckExact(tree.ptr())) {
    spec.kind_ = Kind::Dict;
    spec.context_ = as_list(tree);
    for (const py::handle key : spec.context_) labels.push_back('[' + text(key) + ']');
  } else if (py::object definition = registered_definition(spec.type_)) {
    spec.kind_ = Kind::Registered;
    spec.definition_ = std::move(definition);
    spec.context_ = py::tuple(spec.definition_.attr("flatten_fn")(tree))[1];
    if (const py::object with_keys = spec.definition_.attr("flatten_with_keys_fn");
        !with_keys.is_none()) {
      const py::object entries = py::tuple(with_keys(tree))[0];
      for (const py::handle entry : entries) labels.emplace_back(py::str(entry[py::int_(0)]));
    }
  } else if (PyTuple_Check(tree.ptr()) && py::hasattr(tree, "_fields")) {
    spec.kind_ = Kind::NamedTuple;
    for (const py::handle field : tree.attr("_fields"))
      labels.push_back('.' + std::string(py::str(field)));
  } else {
    leaves.push_back(borrow(tree));
    return spec;
  }
  for (const py::handle child : spec.children_of(tree)) {
    const size_t i = spec.children_.size();
    const std::string label = i < labels.size() ? labels[i] : '[' + std::to_string(i) + ']';
    spec.children_.push_back(flatten(child, spec.path_ + label, leaves, depth + 1));
  }
  return spec;
}

py::list TreeSpec::children_of(py::handle tree) const {
  const auto other_keys = [&](py::handle given) {
    return InputError("'" + path_ + "' has the keys " + text(given) +
                      ", but the program was exported with " + text(context_));
  };
  if (kind_ == Kind::Dict) {
    py::list values;
    for (const py::handle key : context_) {
      if (PyObject* value = PyDict_GetItem(tree.ptr(), key.ptr())) values.append(py::handle(value));
    }
    if (values.size() != py::len(context_) || values.size() != py::len(tree))
      throw other_keys(as_list(tree));
    return values;
  }
  if (kind_ != Kind::Registered) return as_list(tree);
  const py::tuple parts = definition_.attr("flatten_fn")(tree);
  if (!context_.equal(parts[1])) throw other_keys(parts[1]);
  return as_list(parts[0]);
}

void TreeSpec::match(py::handle tree, Leaves& leaves) const {
  if (kind_ == Kind::Leaf) return leaves.push_back(borrow(tree));
  if (const py::handle type = py::type::handle_of(tree); !type.is(type_)) {
    throw InputError("'" + path_ + "' is a " + type_name(type) +
                     ", but the program was exported with a " + type_name(type_));
  }
  const py::list children = children_of(tree);
  if (children.size() != children_.size()) {
    throw InputError("'" + path_ + "' has " + std::to_string(children.size()) +
                     " items, but the program was exported with " +
                     std::to_string(children_.size()));
  }
  for (size_t i = 0; i < children_.size(); ++i) children_[i].match(children[i], leaves);
}

py::object TreeSpec::unflatten(std::span<const py::object>& leaves) const {
  if (kind_ == Kind::Leaf) return std::exchange(leaves, leaves.subspan(1)).front();
  py::list children(children_.size());
  for (size_t i = 0; i < children_.size(); ++i) children[i] = children_[i].unflatten(leaves);
  switch (kind_) {
    case Kind::NamedTuple: return type_.attr("_make")(children);
    case Kind::Registered: return definition_.attr("unflatten_fn")(children, context_);
    case Kind::Dict: {
      py::dict dict;
      for (size_t i = 0; i < children_.size(); ++i)
        dict[py::handle(PyList_GET_ITEM(context_.ptr(), i))] = children[i];
      return dict;
    }
    default: return type_(children);
  }
}

void TreeSpec::append_leaf_paths(std::vector<std::string>& paths) const {
  if (kind_ == Kind::Leaf) paths.push_back(path_);
  for (const TreeSpec& child : children_) child.append_leaf_paths(paths);
}

}  // namespace fxx
