#include "fxx/python/compile/effects/python_steps.h"

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/cpython/generators.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {

py::object actions::call(Values values) {
  PyObject* keywords = values[0];
  const size_t named = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
  return own(
      PyObject_Vectorcall(values[1], values.data() + 2, values.size() - 2 - named, keywords));
}

py::object actions::call_under_modes(Values values) {
  const FunctionStateGuard restore(at::impl::ENABLED);
  set_function_state(items_of(values[0]));
  return call(values.subspan(1));
}

/// Logging and warnings look at their callers' frames, so each gets a stand-in with its file, line
/// and globals.
py::object actions::call_from(Values values) {
  const size_t callers = PyLong_AsSize_t(values[0]);
  py::object next =
      py::cpp_function([&] { return call_under_modes(values.subspan(1 + (2 * callers))); });
  for (size_t i = 0; i < callers; ++i)
    next = own(PyMethod_New(function(values.subspan(1 + (2 * i))).ptr(), next.ptr()));
  return next();
}

py::object actions::allocate(Values values) {
  PyTypeObject* type = as_type(values[0]);
  if (type == &PyCell_Type) return own(PyCell_New(nullptr));
  return own(native_base(type)->tp_new(type, tuple(values.subspan(1)).ptr(), nullptr));
}

py::object actions::tuple(Values values) {
  py::tuple items(values.size());
  for (size_t i = 0; i < values.size(); ++i) PyTuple_SET_ITEM(items.ptr(), i, Py_NewRef(values[i]));
  return items;
}

py::object actions::function(Values values) { return own(PyFunction_New(values[0], values[1])); }

py::object actions::generator(Values values) {
  py::object generator = blank_generator(values[0]);
  generator.attr("__name__") = py::handle(values[1]);
  generator.attr("__qualname__") = py::handle(values[2]);
  return generator;
}

py::object actions::set_class(Values values) {
  static const py::handle name = interned("__class__");
  check(PyObject_GenericSetAttr(values[0], name.ptr(), values[1]));
  return borrow(values[0]);
}

py::object actions::instance_dict(Values values) {
  return own(PyObject_GenericGetDict(values[0], nullptr));
}

py::object actions::refill(Values values) {
  compile::refill(values[0], static_cast<Kind>(PyLong_AsLong(values[1])), values.subspan(2));
  return {};
}

py::object actions::hit_cache(Values values) {
  return peek_lru_cache(values[1], values.subspan(2), values[0]) ? call(values) : py::object();
}

py::object actions::get_entry(Values values) {
  return own(PyDict_Type.tp_as_mapping->mp_subscript(values[0], values[1]));
}

py::object actions::get_class_attribute(Values values) {
  return own(PyType_Type.tp_getattro(values[0], values[1]));
}

py::object actions::get_member(Values values) {
  PyObject* value = member_at(values[0], PyLong_AsSsize_t(values[1]));
  if (value == nullptr) throw py::attribute_error("another thread has deleted this attribute");
  return borrow(value);
}

py::object actions::set_entry(Values values) {
  const PyTypeObject* base = native_base(Py_TYPE(values[0]));
  check(base->tp_as_mapping->mp_ass_subscript(values[0], values[1], values[2]));
  return {};
}

py::object actions::set_class_attribute(Values values) {
  check(PyType_Type.tp_setattro(values[0], values[1], values[2]));
  return {};
}

py::object actions::set_member(Values values) {
  Py_XDECREF(
      std::exchange(member_at(values[0], PyLong_AsSsize_t(values[1])), Py_XNewRef(values[2])));
  return {};
}

py::object actions::set_gradient(Values values) {
  static const py::handle name = interned("grad");
  check(PyObject_GenericSetAttr(values[0], name.ptr(), values[1]));
  return {};
}

bool PythonSteps::reads_alike(const Registers& a, const Registers& b) const {
  return std::ranges::all_of(steps_, [&](const Step& step) {
    return std::ranges::all_of(step.operands, [&](const Operand& operand) {
      return operand.from != Operand::From::Register ||
             is_interchangeable(a[operand.index], b[operand.index]);
    });
  });
}

void PythonSteps::run(Registers& registers, std::span<const py::object> tensors, size_t first,
                      size_t end) const {
  c10::SmallVector<PyObject*, 16> values;
  for (const auto& [action, operands, result] : std::span(steps_).subspan(first, end - first)) {
    values.clear();
    for (const Operand& operand : operands) values.push_back(operand.get(registers, tensors).ptr());
    registers[result] = action({values.data(), values.size()});
  }
}

}  // namespace fxx::compile
