#include "fxx/python/convert/signature.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

/// A subclass may change what operators do, and the graph holds what the example's class did.
bool behaves_alike(py::handle type, py::handle exported) {
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  static const py::handle fake = import_forever("torch._subclasses.fake_tensor", "FakeTensor");
  const auto ordinary = [](py::handle t) {
    return t.is(tensor_type()) || t.is(parameter) || t.is(fake);
  };
  return type.is(exported) || (ordinary(type) && ordinary(exported));
}

/// What the program was exported with, if `value` is not like it.
std::optional<std::string> unlike(py::handle value, const Signature::Leaf& leaf) {
  const py::handle type = py::type::handle_of(value);
  if (leaf.constant) {
    // `repr` tells -0.0 from 0.0, and finds NaN equal to itself.
    if (value.is(leaf.constant) ||
        (type.is(leaf.type) && py::repr(value).equal(py::repr(leaf.constant))))
      return {};
    if (is_enum(value) && leaf.type.is(py::type::of(py::str())) &&
        py::repr(value).equal(leaf.constant))
      return {};
    return describe_value(leaf.constant) +
           ". Only tensors, and integers named in dynamic_shapes, may vary between calls";
  }
  if (PyType_IsSubtype(as_type(leaf.type), as_type(tensor_type())) == 0)
    return type.is(leaf.type) || is_symbolic_number(value) ? std::optional<std::string>()
                                                           : "a number";
  if (!is_tensor(value)) return "a tensor";
  if (behaves_alike(type, leaf.type)) return {};
  return "a " + std::string(py::str(leaf.type.attr("__name__")));
}

}  // namespace

bool is_enum(py::handle value) {
  static const py::handle enumeration = import_forever("enum", "Enum");
  return is_instance(value, enumeration);
}

std::string describe_value(py::handle value) {
  if (is_constant(value)) return py::repr(value);
  return "a " + std::string(py::str(py::type::handle_of(value).attr("__name__")));
}

void refuse_leaf(py::handle leaf, const std::string& path) {
  refuse(Reason::UnsupportedValue,
         "'" + path + "', a " + qualified_type_name(py::type::handle_of(leaf)) + ',');
}

PositionalNames PositionalNames::of(py::handle module) {
  const py::tuple names = hooks().positional_names(module);
  return {names[0].cast<std::vector<std::string>>(), py::str(names[1])};
}

Leaves Signature::learn(py::handle module, const py::tuple& args, const py::dict& kwargs) {
  positional = PositionalNames::of(module);
  positional_count = args.size();
  Leaves values;
  for (size_t i = 0; i < args.size(); ++i)
    arguments.push_back(TreeSpec::flatten(args[i], positional.at(i), values));
  for (const auto [name, value] : kwargs)
    arguments.push_back(TreeSpec::flatten(value, py::str(name), values));
  std::vector<std::string> paths;
  for (const TreeSpec& argument : arguments) argument.append_leaf_paths(paths);
  for (size_t i = 0; i < values.size(); ++i) {
    const py::object& value = values[i];
    const bool varies = is_tensor(value) || is_symbolic_number(value);
    if (!varies && !is_constant(value)) refuse_leaf(value, paths[i]);
    const py::object type =
        is_symbolic_number(value) ? py::type::of(py::int_()) : py::type::of(value);
    leaves.push_back({paths[i], type, varies ? py::object() : value});
  }
  return values;
}

Leaves Signature::bind(const py::tuple& args, const py::dict& kwargs) const {
  Leaves values = match(args, kwargs);
  check(values);
  return values;
}

Leaves Signature::match(const py::tuple& args, const py::dict& kwargs) const {
  std::vector<py::handle> given(arguments.size());
  const auto give = [&](const std::string& name, py::handle value) {
    const auto argument = std::ranges::find(arguments, name, &TreeSpec::path);
    if (argument == arguments.end()) {
      throw InputError("got the argument '" + name + "', but the program was exported without it");
    }
    py::handle& slot = given[argument - arguments.begin()];
    if (slot) throw InputError("got two values for the argument '" + name + "'");
    slot = value;
  };
  for (size_t i = 0; i < args.size(); ++i) give(positional.at(i), args[i]);
  for (const auto [name, value] : kwargs) give(py::str(name), value);

  Leaves values;
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i]) throw InputError("the argument '" + arguments[i].path() + "' is missing");
    arguments[i].match(given[i], values);
  }
  return values;
}

void Signature::check(std::span<const py::object> values) const {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i]) continue;
    if (const std::optional<std::string> exported = unlike(values[i], leaves[i])) {
      throw InputError("the argument '" + leaves[i].path + "' is " + describe_value(values[i]) +
                       ", but the program was exported with " + *exported);
    }
  }
}

std::pair<py::tuple, py::dict> Signature::unbind(std::span<const py::object> values) const {
  py::tuple args(positional_count);
  py::dict kwargs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i < positional_count) {
      args[i] = arguments[i].unflatten(values);
    } else {
      kwargs[py::str(arguments[i].path())] = arguments[i].unflatten(values);
    }
  }
  return {args, kwargs};
}

py::tuple Signature::describe() const {
  py::list names;
  py::list trees;
  for (const TreeSpec& argument : arguments) {
    names.append(argument.path());
    trees.append(argument.describe());
  }
  return py::make_tuple(names, positional_count, trees, output.describe());
}

Signature Signature::described_by(py::handle description) {
  const auto [names, count, trees, result] =
      description.cast<std::tuple<std::vector<std::string>, size_t, py::list, py::object>>();
  Signature signature{.positional_count = count,
                      .output = TreeSpec::described_by(result, "output")};
  std::vector<std::string> paths;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i < count) signature.positional.named.push_back(names[i]);
    signature.arguments.emplace_back(TreeSpec::described_by(trees[i], names[i]))
        .append_leaf_paths(paths);
  }
  for (std::string& path : paths)
    signature.leaves.push_back({std::move(path), borrow(tensor_type())});
  return signature;
}

}  // namespace fxx
