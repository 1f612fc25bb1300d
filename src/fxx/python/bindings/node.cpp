// `fxx.Node`, with the attributes and methods of `torch.fx.Node`.
#include <pybind11/pybind11.h>

#include "fxx/ir/print.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/objects/arguments.h"

namespace fxx {
namespace {

Node& as_node(py::handle self) { return *NodeObject::of(self).node; }
GraphObject& owner_of(py::handle self) { return NodeObject::of(self).owner(); }
Graph& graph_of(py::handle self) { return owner_of(self).graph; }

py::object get_graph(py::handle self) { return NodeObject::of(self).graph; }
py::object get_name(py::handle self) { return py::str(as_node(self).name().str()); }
py::object get_op(py::handle self) { return borrow(to_python(as_node(self).opcode())); }
py::object get_target(py::handle self) { return to_python(as_node(self).target()); }
py::object get_args(py::handle self) { return to_python(as_node(self).args(), owner_of(self)); }
py::object get_kwargs(py::handle self) { return to_python(as_node(self).kwargs(), owner_of(self)); }
py::object get_type(py::handle self) { return owner_of(self).type(as_node(self)); }
py::object get_meta(py::handle self) { return owner_of(self).meta(as_node(self)); }
py::object get_next(py::handle self) { return owner_of(self).wrap(*as_node(self).next()); }
py::object get_previous(py::handle self) { return owner_of(self).wrap(*as_node(self).previous()); }
py::object get_erased(py::handle self) { return py::bool_(as_node(self).erased()); }
py::object get_stack_trace(py::handle self) { return get_meta(self).attr("get")("stack_trace"); }

py::object get_users(py::handle self) {
  py::dict users;
  for (const Use& use : as_node(self).uses()) users[owner_of(self).wrap(*use.user)] = py::none();
  return users;
}

py::object get_inputs(py::handle self) {
  py::list inputs;
  for (const Use& use : as_node(self).inputs()) inputs.append(owner_of(self).wrap(*use.value));
  return inputs;
}

void set_name(py::handle self, py::handle name) {
  graph_of(self).rename(as_node(self), Name::parse(std::string(py::str(name))));
}
void set_op(py::handle self, py::handle op) {
  graph_of(self).retarget(as_node(self), parse_opcode(op), as_node(self).target());
}
void set_target(py::handle self, py::handle target) {
  graph_of(self).retarget(as_node(self), as_node(self).opcode(), owner_of(self).target_for(target));
}
void set_args(py::handle self, py::handle args) {
  graph_of(self).set_arguments(as_node(self), to_arguments(args), as_node(self).kwargs());
}
void set_kwargs(py::handle self, py::handle kwargs) {
  graph_of(self).set_arguments(as_node(self), as_node(self).args(), to_keywords(kwargs));
}
void set_type(py::handle self, py::handle type) { owner_of(self).set_type(as_node(self), type); }
void set_stack_trace(py::handle self, py::handle text) { get_meta(self)["stack_trace"] = text; }

void set_meta(py::handle self, py::handle meta) {
  if (!PyDict_Check(meta.ptr())) throw py::type_error("meta must be a dict");
  owner_of(self).set_meta(as_node(self), borrow(meta));
}

void update_arg(py::handle self, py::handle index, py::handle value) {
  const py::list args(get_args(self));
  args[index] = value;
  set_args(self, args);
}

void insert_arg(py::handle self, int64_t index, py::handle value) {
  const py::list args(get_args(self));
  if (index < 0 || index > std::ssize(args))
    throw py::index_error("insert_arg needs an index from 0 to len(args)");
  args.attr("insert")(index, value);
  set_args(self, args);
}

void update_kwarg(py::handle self, py::handle key, py::handle value) {
  const auto kwargs = own<py::dict>(PyDict_Copy(get_kwargs(self).ptr()));
  kwargs[key] = value;
  set_kwargs(self, kwargs);
}

py::list replace_all_uses_with(py::handle self, py::handle replacement, const py::object& wanted,
                               bool propagate_meta) {
  const Argument argument = to_argument(replacement);
  if (propagate_meta) {
    if (py::len(get_meta(replacement)) > 0)
      throw py::value_error("propagate_meta=True needs a replacement whose meta is empty");
    get_meta(replacement).attr("update")(get_meta(self));
  }
  py::list changed;
  for (const py::handle user : get_users(self)) {
    if (!wanted.is_none() && !py::bool_(wanted(user))) continue;
    graph_of(self).replace_input(as_node(user), as_node(self), argument);
    changed.append(user);
  }
  return changed;
}

template <class Compare>
py::object compare(py::handle self, py::handle other) {
  if (!NodeObject::holds(other)) return borrow(Py_NotImplemented);
  return py::bool_(
      Compare()(graph_of(self).position(as_node(self)), graph_of(self).position(as_node(other))));
}

std::string format(py::handle self) {
  const py::object type = get_type(self);
  return format_node(as_node(self),
                     type.is_none() ? "" : std::string(py::str(hooks().type_name(type))));
}

}  // namespace

void bind_node(py::module_& module) {
  const py::handle type = NativeType<NodeObject>::define(
      "fxx.node.Node", "One step of a Graph. Make nodes with the Graph's methods.");
  module.attr("Node") = type;
  Members(type)
      .property<get_graph>("graph")
      .property<get_name, set_name>("name")
      .property<get_op, set_op>("op")
      .property<get_target, set_target>("target")
      .property<get_args, set_args>("args", "To change it, assign to it.")
      .property<get_kwargs, set_kwargs>("kwargs", "To change it, assign to it.")
      .property<get_type, set_type>("type")
      .property<get_meta, set_meta>("meta")
      .property<get_stack_trace, set_stack_trace>("stack_trace")
      .property<get_users>("users", "A new dict whose keys are the nodes that read this one.")
      .property<get_inputs>("all_input_nodes")
      .property<get_next>("next")
      .property<get_previous>("prev")
      .property<get_erased>("_erased")
      .method("__init__",
              [](py::handle self, const py::args&, const py::kwargs&) { NodeObject::of(self); })
      .method("__repr__", get_name)
      .method("__lt__", compare<std::less<>>)
      .method("__le__", compare<std::less_equal<>>)
      .method("__gt__", compare<std::greater<>>)
      .method("__ge__", compare<std::greater_equal<>>)
      .method("format_node", format)
      .method(
          "prepend",
          [](py::handle self, py::handle x) {
            graph_of(self).move_before(as_node(x), as_node(self));
          },
          py::arg("x"), "Move `x` to just before this node.")
      .method(
          "append",
          [](py::handle self, py::handle x) {
            graph_of(self).require_member(as_node(self));
            graph_of(self).move_before(as_node(x), *as_node(self).next());
          },
          py::arg("x"), "Move `x` to just after this node.")
      .method("update_arg", update_arg, py::arg("idx"), py::arg("arg"))
      .method("insert_arg", insert_arg, py::arg("idx"), py::arg("arg"))
      .method("update_kwarg", update_kwarg, py::arg("key"), py::arg("arg"))
      .method(
          "replace_input_with",
          [](py::handle self, py::handle old, py::handle replacement) {
            graph_of(self).replace_input(as_node(self), as_node(old), to_argument(replacement));
          },
          py::arg("old_input"), py::arg("new_input"))
      .method("replace_all_uses_with", replace_all_uses_with, py::arg("replace_with"),
              py::arg("delete_user_cb") = py::none(), py::kw_only(),
              py::arg("propagate_meta") = false, "Returns the users that were changed.");

  const auto mutability = [](bool is_mutable) {
    return is_mutable ? Mutability::Mutable : Mutability::Immutable;
  };
  module.def(
      "map_aggregate",
      [=](py::handle tree, const py::function& f, bool is_mutable) {
        return map_leaves(tree, [&](py::handle leaf) { return f(leaf); }, mutability(is_mutable));
      },
      py::arg("a"), py::arg("fn"), py::kw_only(), py::arg("mutable") = false,
      "Apply `fn` to everything in nested tuples, lists, dicts and slices.");
  module.def(
      "map_arg",
      [=](py::handle tree, const py::function& f, bool is_mutable) {
        return map_leaves(
            tree, [&](py::handle leaf) { return NodeObject::holds(leaf) ? f(leaf) : borrow(leaf); },
            mutability(is_mutable));
      },
      py::arg("a"), py::arg("fn"), py::kw_only(), py::arg("mutable") = false,
      "Apply `fn` to each Node in nested tuples, lists, dicts and slices.");
}

}  // namespace fxx
