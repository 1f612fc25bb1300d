#include "fxx/python/trace/proxy.h"

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/python/trace/builder.h"
#include "fxx/python/trace/session.h"

namespace fxx {
namespace {

struct ProxyObject {
  py::object node;  ///< An attribute has none until it is used as a value: it may be a method.
  py::object tracer;
  py::object root;
  py::object attribute;

  template <class F>
  void references(const F& f) const {
    for (const py::object* held : {&node, &tracer, &root, &attribute}) f(*held);
  }
  void clear() { const ProxyObject dropped = std::exchange(*this, {}); }
};
using Native = NativeType<ProxyObject>;

py::handle attribute_type;

/// Python's operators, by the name of their function. Each also has a reflected and an in-place
/// form.
constexpr std::array kArithmetic = {"add", "sub", "mul",    "floordiv", "truediv",
                                    "mod", "pow", "lshift", "rshift",   "and_",
                                    "or_", "xor", "matmul"};

struct Special {
  const char* method;
  const char* module;
  const char* function;
};
constexpr auto kSpecial = std::to_array<Special>({
    {"__eq__", "operator", "eq"},
    {"__ne__", "operator", "ne"},
    {"__lt__", "operator", "lt"},
    {"__le__", "operator", "le"},
    {"__gt__", "operator", "gt"},
    {"__ge__", "operator", "ge"},
    {"__pos__", "operator", "pos"},
    {"__neg__", "operator", "neg"},
    {"__invert__", "operator", "invert"},
    {"__abs__", "operator", "abs"},
    {"__getitem__", "operator", "getitem"},
    {"__setitem__", "operator", "setitem"},
    {"__round__", "builtins", "round"},
    {"__divmod__", "builtins", "divmod"},
    {"__floor__", "math", "floor"},
    {"__ceil__", "math", "ceil"},
    {"__trunc__", "math", "trunc"},
});

/// Python insists on real results from these, so they need an example of the value.
constexpr auto kConversions = std::to_array<Special>({
    {"__len__", "builtins", "len"},
    {"__index__", "operator", "index"},
    {"__int__", "builtins", "int"},
    {"__float__", "builtins", "float"},
});

/// Assigning to any other attribute only annotates the proxy.
constexpr Words kTensorProperties("data grad requires_grad real imag");

bool is_exact(py::handle proxy) {
  const py::handle type = py::type::handle_of(proxy);
  return type.is(Native::type()) || type.is(attribute_type);
}

py::object require(const py::object& field) {
  if (!field) throw py::value_error("this Proxy has no node; its __init__ must call that of Proxy");
  return field;
}

py::tuple prepend(py::handle first, const py::tuple& rest) { return py::make_tuple(first) + rest; }

py::object record(py::handle proxy, py::handle function, const py::tuple& args) {
  return create_proxy(tracer_of(proxy), {Opcode::CallFunction, function, args});
}

py::object record_method(py::handle proxy, py::handle name, const py::tuple& args,
                         const py::dict& kwargs) {
  return create_proxy(tracer_of(proxy), {Opcode::CallMethod, name, args, kwargs});
}

/// A method of the tracer, which a subclass may have written.
template <class... Arguments>
py::object ask_tracer(const char* method, py::handle proxy, const Arguments&... arguments) {
  const Stepper::Switch off(false);
  return tracer_of(proxy).attr(method)(proxy, arguments...);
}

py::object get_node(py::handle self) {
  static const py::handle getattr = import_forever("builtins", "getattr");
  ProxyObject& proxy = Native::of(self);
  if (!proxy.node && proxy.root)
    proxy.node = node_of(record(self, getattr, py::make_tuple(proxy.root, proxy.attribute)));
  return require(proxy.node);
}

template <auto kField>
py::object get(py::handle self) {
  return require(Native::of(self).*kField);
}

template <auto kField>
void set(py::handle self, py::handle value) {
  Native::of(self).*kField = borrow(value);
}

void initialize(py::handle self, const py::object& node, const py::object& tracer) {
  Native::of(self) = {node,
                      tracer.is_none() ? hooks().GraphAppendingTracer(node.attr("graph")) : tracer};
}

void initialize_attribute(py::handle self, const py::object& root, const py::object& name) {
  Native::of(self) = {{}, tracer_of(root), root, name};
}

py::object get_attribute(const py::object& self, const py::str& name) {
  // NumPy and copy probe for protocols by such names.
  if (const auto text = name.cast<std::string_view>();
      text.starts_with("__") && text.ends_with("__") && text != "__name__") {
    throw py::attribute_error(std::string(text));
  }
  py::object attribute = Native::make(attribute_type);
  initialize_attribute(attribute, self, name);
  return attribute;
}

void set_attribute(py::handle self, const py::str& name, py::handle value) {
  static const py::handle setattr = import_forever("builtins", "setattr");
  if (kTensorProperties.contains(name.cast<std::string_view>())) {
    record(self, setattr, py::make_tuple(self, name, value));
  } else {
    check(PyObject_GenericSetAttr(self.ptr(), name.ptr(), value.ptr()));
  }
}

/// `a, b = proxy` says how many items there are.
py::object iterate(py::handle self) {
  if (const Frame caller = Frame::current(); caller.raw != nullptr) {
    if (const Instruction instruction = Bytecode(caller.code).at(caller.offset);
        instruction.op == Op::Unpack) {
      py::list items;
      for (int i = 0; i < instruction.arg; ++i) items.append(self[py::int_(i)]);
      return py::iter(items);
    }
  }
  return ask_tracer("iter", self);
}

py::object record_torch_function(py::handle proxy, py::handle function, const py::tuple& args,
                                 const py::dict& kwargs) {
  const Stepper::Switch off(false);
  if (!PyCFunction_Check(function.ptr())) {
    if (const py::object name = hooks().tensor_method_name(function); !name.is_none())
      return record_method(proxy, name, args, kwargs);
  }
  return create_proxy(tracer_of(proxy), {Opcode::CallFunction, function, args, kwargs});
}

py::object torch_function(py::handle /*cls*/, py::handle function, py::handle /*types*/,
                          const py::object& args, const py::object& kwargs) {
  const py::tuple positional = args.is_none() ? py::tuple() : py::tuple(args);
  const py::dict named = kwargs.is_none() ? py::dict() : py::dict(kwargs);
  const py::handle proxy = find_proxy(py::make_tuple(positional, named));
  if (!proxy) return borrow(Py_NotImplemented);
  return record_torch_function(proxy, function, positional, named);
}

void define_operators(Members& members) {
  const auto forward = [&](const std::string& method, py::handle function) {
    members.method(method.c_str(), [function](py::handle self, const py::args& rest) {
      return record(self, function, prepend(self, rest));
    });
  };
  for (const auto& [method, module, function] : kSpecial)
    forward(method, import_forever(module, function));
  for (const std::string name : kArithmetic) {
    const std::string stem = name.substr(0, name.find('_'));
    const py::handle function = import_forever("operator", name.c_str());
    const py::handle in_place = import_forever("operator", ('i' + stem).c_str());
    forward("__" + stem + "__", function);
    members.method(("__r" + stem + "__").c_str(), [function](py::handle self, py::handle left) {
      return record(self, function, py::make_tuple(left, self));
    });
    members.method(("__i" + stem + "__").c_str(),
                   [function, in_place](py::handle self, py::handle right) {
                     py::object result = record(self, function, py::make_tuple(self, right));
                     if (TraceSession* session = TraceSession::of(tracer_of(self)))
                       session->note_augmented(result, function, in_place);
                     return result;
                   });
  }
  for (const auto& [method, module, function] : kConversions) {
    members.method(method, [convert = import_forever(module, function)](py::handle self) {
      return ask_tracer("_settle", self, convert);
    });
  }
}

}  // namespace

void define_proxy(py::module_& module) {
  const py::handle type = Native::define("fxx.proxy.Proxy",
                                         "Proxy(node, tracer=None)\n--\n\nStands for the value of "
                                         "a node, and adds a node for whatever is done to it.");
  Members members(type);
  members.method("__init__", initialize, py::arg("node"), py::arg("tracer") = py::none())
      .property<get_node, set<&ProxyObject::node>>("node")
      .property<get<&ProxyObject::tracer>, set<&ProxyObject::tracer>>("tracer")
      .method("__getattr__", get_attribute)
      .method("__setattr__", set_attribute)
      .method("__call__",
              [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
                return record_method(self, py::str("__call__"), prepend(self, args), kwargs);
              })
      .method("__iter__", iterate)
      .method("__bool__", [](py::handle self) { return ask_tracer("to_bool", self); })
      .method("__contains__",
              [](py::handle self, py::handle item) {
                return record(self, import_module("operator").attr("contains"),
                              py::make_tuple(self, item));
              })
      .method("__copy__",
              [](py::handle self) { return make_proxy(node_of(self), tracer_of(self)); })
      .method("__deepcopy__",
              [](py::handle self, py::handle /*memo*/) {
                return record(self, import_module("copy").attr("deepcopy"), py::make_tuple(self));
              })
      .method("keys", [](py::handle self) { return ask_tracer("keys", self); });
  define_operators(members);
  const py::cpp_function dispatch(torch_function, py::name("__torch_function__"), py::arg("cls"),
                                  py::arg("orig_method"), py::arg("types"),
                                  py::arg("args") = py::none(), py::arg("kwargs") = py::none());
  py::setattr(type, "__torch_function__", own(PyClassMethod_New(dispatch.ptr())));

  const char* doc =
      "Attribute(root, attr)\n--\n\nAn attribute of a Proxy. Calling it gives a call_method node.";
  const py::dict facts(py::arg("__module__") = "fxx.proxy", py::arg("__doc__") = doc);
  attribute_type = py::type::handle_of(type)("Attribute", py::make_tuple(type), facts).release();
  Members(attribute_type)
      .method("__init__", initialize_attribute, py::arg("root"), py::arg("attr"))
      .property<get<&ProxyObject::root>>("root")
      .property<get<&ProxyObject::attribute>>("attr")
      .method("__call__", [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
        return record_method(self, get<&ProxyObject::attribute>(self),
                             prepend(get<&ProxyObject::root>(self), args), kwargs);
      });
  module.attr("Proxy") = type;
  module.attr("Attribute") = attribute_type;
}

bool is_proxy(py::handle object) { return Native::holds(object); }

py::handle find_proxy(py::handle tree) { return find_leaf(tree, is_proxy); }

py::object make_proxy(py::handle node, py::handle tracer) {
  py::object proxy = Native::make();
  Native::of(proxy) = {borrow(node), borrow(tracer)};
  return proxy;
}

py::object node_of(py::handle proxy) {
  const Stepper::Switch off(false);
  return is_exact(proxy) ? get_node(proxy) : proxy.attr("node");
}

py::object tracer_of(py::handle proxy) {
  return is_exact(proxy) ? get<&ProxyObject::tracer>(proxy) : proxy.attr("tracer");
}

py::object record_torch_call(py::handle proxy, py::handle function, const py::tuple& args,
                             const py::dict& kwargs) {
  if (is_exact(proxy)) return record_torch_function(proxy, function, args, kwargs);
  const Stepper::Switch off(false);
  const py::handle type = py::type::handle_of(proxy);
  return type.attr("__torch_function__")(function, py::make_tuple(type), args, kwargs);
}

}  // namespace fxx
