#include "fxx/python/convert/pytree.h"

#include <algorithm>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

constexpr int kMaxDepth = 100;

py::object registered_definition(py::handle type) {
  static const py::handle registry = import_forever("torch.utils._pytree", "SUPPORTED_NODES");
  return borrow(PyDict_GetItem(registry.ptr(), type.ptr()));
}

py::list as_list(py::handle iterable) { return own<py::list>(PySequence_List(iterable.ptr())); }

std::string type_name(py::handle type) { return py::str(type.attr("__name__")); }

std::string text(py::handle object) { return py::repr(object); }

bool is_wrapper(py::handle tensor) {
  return has_python_dispatch(as_tensor(tensor)) && py::hasattr(tensor, "__tensor_unflatten__");
}

}  // namespace

Leaves to_leaves(c10::ArrayRef<c10::IValue> values) {
  return c10::fmap(values, [](const c10::IValue& value) { return to_python(value); });
}

std::vector<c10::IValue> to_values(std::span<const py::object> leaves) {
  return c10::fmap(leaves, to_ivalue);
}

TreeSpec TreeSpec::flatten(py::handle tree, std::string path, Leaves& leaves,
                           Subclasses subclasses) {
  return flatten(tree, std::move(path), leaves, subclasses, 0);
}

TreeSpec TreeSpec::flatten(py::handle tree, std::string path, Leaves& leaves, Subclasses subclasses,
                           int depth) {
  if (depth > kMaxDepth) {
    throw py::value_error("'" + path.substr(0, path.find_first_of("[.")) +
                          "' contains itself, or is nested more than 100 levels deep");
  }
  TreeSpec spec;
  spec.path_ = std::move(path);
  if (!is_tensor(tree)) {
    spec.set_type(py::type::handle_of(tree));
  } else if (subclasses == Subclasses::Unwrapped && is_wrapper(tree)) {
    spec.set_type(hooks().SubclassSpec);
    spec.context_ = spec.type_.attr("of")(tree, spec.path_);
  }
  std::vector<std::string> labels;
  if (spec.kind_ == Kind::Leaf) {
    leaves.push_back(borrow(tree));
    return spec;
  }
  const Nesting nesting;
  if (spec.kind_ == Kind::Dict) spec.context_ = as_list(tree);
  if (spec.kind_ == Kind::Object) spec.context_ = hooks().describe_object(tree);
  if (spec.kind_ == Kind::Record) spec.context_ = py::make_tuple(as_list(tree));
  if (spec.kind_ == Kind::Registered) {
    spec.context_ = py::tuple(spec.definition_.attr("flatten_fn")(tree))[1];
    if (const py::object with_keys = spec.definition_.attr("flatten_with_keys_fn");
        !with_keys.is_none()) {
      const py::object entries = py::tuple(with_keys(tree))[0];
      for (const py::handle entry : entries) labels.emplace_back(py::str(entry[py::int_(0)]));
    }
  }
  for (const py::handle child : spec.children_of(tree)) {
    const size_t i = spec.children_.size();
    const std::string label = i < labels.size() ? labels[i] : spec.label(i);
    spec.children_.push_back(flatten(child, spec.path_ + label, leaves, subclasses, depth + 1));
  }
  return spec;
}

void TreeSpec::set_type(py::handle type) {
  static const py::handle size = import_forever("torch", "Size");
  type_ = borrow(type);
  const PyTypeObject* raw = as_type(type);
  if (raw == &PyTuple_Type || raw == &PyList_Type || type.is(size)) {
    kind_ = Kind::Sequence;
  } else if (raw == &PyDict_Type) {
    kind_ = Kind::Dict;
  } else if (type.is(hooks().Record)) {
    kind_ = Kind::Record;
  } else if (type.is(hooks().SubclassSpec)) {
    kind_ = Kind::Subclass;
  } else if (py::object definition = registered_definition(type)) {
    kind_ = Kind::Registered;
    definition_ = std::move(definition);
  } else if (PyType_IsSubtype(as_type(type), &PyTuple_Type) != 0 && py::hasattr(type, "_fields")) {
    kind_ = Kind::NamedTuple;
  } else if (hooks().is_plain_class(type).cast<bool>()) {
    kind_ = Kind::Object;
  }
}

std::string TreeSpec::label(size_t child) const {
  const py::int_ index(child);
  if (kind_ == Kind::Dict) return '[' + text(context_[index]) + ']';
  if (kind_ == Kind::NamedTuple) return '.' + std::string(py::str(type_.attr("_fields")[index]));
  if (kind_ == Kind::Object || kind_ == Kind::Record || kind_ == Kind::Subclass)
    return '.' + std::string(py::str(context_[py::int_(0)][index]));
  return '[' + std::to_string(child) + ']';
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
  if (kind_ == Kind::Object || kind_ == Kind::Record) {
    py::object parts = hooks().parts_of(tree, context_, kind_ == Kind::Object);
    if (!parts.is_none()) return parts;
    throw InputError("'" + path_ +
                     "' does not have the attributes that the program was exported with, " +
                     text(context_[py::int_(0)]));
  }
  if (kind_ == Kind::Subclass) return context_.attr("parts_of")(tree);
  if (kind_ != Kind::Registered) return as_list(tree);
  const py::tuple parts = definition_.attr("flatten_fn")(tree);
  if (!context_.equal(parts[1])) throw other_keys(parts[1]);
  return as_list(parts[0]);
}

void TreeSpec::match(py::handle tree, Leaves& leaves) const {
  if (kind_ == Kind::Leaf) return leaves.push_back(borrow(tree));
  if (kind_ == Kind::Subclass) context_.attr("check")(tree, path_);
  // A file cannot hold a class, so a loaded program has a record or a named tuple in its place.
  const py::handle type = py::type::handle_of(tree);
  const bool is_alike = kind_ == Kind::Record || kind_ == Kind::Subclass ||
                        (kind_ == Kind::NamedTuple &&
                         py::getattr(type, "_fields", py::none()).equal(type_.attr("_fields")));
  if (!type.is(type_) && !is_alike) {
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
    case Kind::Object: return hooks().build_object(type_, context_, children);
    case Kind::Record: return type_.attr("of")(context_[py::int_(0)], children);
    case Kind::Subclass: return context_.attr("build")(children, Recorder::listening() != nullptr);
    case Kind::Dict: {
      py::dict dict;
      for (size_t i = 0; i < children_.size(); ++i)
        dict[py::handle(PyList_GET_ITEM(context_.ptr(), i))] = children[i];
      return dict;
    }
    default: return type_(children);
  }
}

py::object TreeSpec::rebuild(c10::ArrayRef<c10::IValue> values) const {
  const Leaves leaves = to_leaves(values);
  std::span<const py::object> rest = leaves;
  return unflatten(rest);
}

void TreeSpec::distribute(py::handle given_annotations, Leaves& leaves) const {
  py::object annotations = borrow(given_annotations);
  if (kind_ == Kind::Leaf) return leaves.push_back(annotations);
  if (kind_ == Kind::Subclass) annotations = context_.attr("annotate_parts")(annotations, path_);
  Leaves parts(children_.size(), py::none());
  const auto misfit = [&](const std::string& why) {
    return InputError("dynamic_shapes does not fit '" + path_ + "', a " + type_name(type_) + ": " +
                      why);
  };
  if (PyDict_Check(annotations.ptr())) {
    for (const auto [key, part] : borrow<py::dict>(annotations)) {
      const auto child = std::ranges::find_if(children_, [&, key = key](const TreeSpec& c) {
        return c.path_ == path_ + '[' + text(key) + ']' ||
               c.path_ == path_ + '.' + std::string(py::str(key));
      });
      if (child == children_.end()) throw misfit("it has no item " + text(key));
      parts[child - children_.begin()] = borrow(part);
    }
  } else if (!annotations.is_none()) {
    const bool is_sequence = PyList_Check(annotations.ptr()) || PyTuple_Check(annotations.ptr());
    if (!is_sequence && !py::type::handle_of(annotations).is(type_))
      throw misfit("give a list or a dict with an entry for each item, not " + text(annotations));
    const py::list given = is_sequence ? as_list(annotations) : children_of(annotations);
    if (given.size() != parts.size())
      throw misfit("it has " + std::to_string(parts.size()) + " items, not " +
                   std::to_string(given.size()));
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = given[i];
  }
  for (size_t i = 0; i < parts.size(); ++i) children_[i].distribute(parts[i], leaves);
}

py::object TreeSpec::describe() const {
  if (kind_ == Kind::Leaf) return py::none();
  py::list children;
  for (const TreeSpec& child : children_) children.append(child.describe());
  return py::make_tuple(type_, context_ ? context_ : py::none(), children);
}

TreeSpec TreeSpec::described_by(py::handle description, std::string path) {
  TreeSpec spec;
  spec.path_ = std::move(path);
  if (description.is_none()) return spec;
  const auto parts = description.cast<py::tuple>();
  spec.set_type(parts[0].cast<py::type>());
  spec.context_ = spec.kind_ == Kind::Dict ? as_list(parts[1]) : py::object(parts[1]);
  for (const py::handle child : parts[2])
    spec.children_.push_back(described_by(child, spec.path_ + spec.label(spec.children_.size())));
  if (spec.kind_ == Kind::Leaf ||
      (spec.kind_ == Kind::Dict && py::len(spec.context_) != spec.children_.size()))
    throw py::value_error("'" + spec.path_ + "' is not a container as described");
  return spec;
}

void TreeSpec::append_leaf_paths(std::vector<std::string>& paths) const {
  if (kind_ == Kind::Leaf) paths.push_back(path_);
  for (const TreeSpec& child : children_) child.append_leaf_paths(paths);
}

bool TreeSpec::has_subclass() const {
  return kind_ == Kind::Subclass || std::ranges::any_of(children_, &TreeSpec::has_subclass);
}

}  // namespace fxx
