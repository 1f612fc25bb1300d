#include "fxx/python/convert/values.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include "fxx/python/convert/hooks.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

/// A Python object inside an IValue, which may be dropped without the GIL.
class HeldObject final : public HostObject {
 public:
  explicit HeldObject(py::handle object) : object_(object.inc_ref()) {}
  HeldObject(const HeldObject&) = delete;
  HeldObject& operator=(const HeldObject&) = delete;
  ~HeldObject() override {
    const PyGILState_STATE gil = PyGILState_Ensure();
    object_.dec_ref();
    PyGILState_Release(gil);
  }

  PyObject* getPyObject() override { return object_.ptr(); }
  c10::InferredType tryToInferType() override { return {c10::PyObjectType::get()}; }
  c10::IValue toIValue(const c10::TypePtr& /*type*/, std::optional<int32_t> /*size*/) override {
    TORCH_CHECK_TYPE(false, toStr(), " has no counterpart in C++");
  }
  std::string toStr() override {
    const py::gil_scoped_acquire gil;
    return py::repr(object_);
  }
  std::vector<at::Tensor> extractTensors() override { return {}; }
  std::string display() const override {
    const py::gil_scoped_acquire gil;
    return py::str(object_);
  }
  bool equals(const HostObject& other) const override {
    const py::handle theirs = static_cast<const HeldObject&>(other).object_;
    if (object_.is(theirs)) return true;
    const py::gil_scoped_acquire gil;
    // Only an immutable value has an equality that can be trusted to be quick and to last.
    return Py_TYPE(object_.ptr()) == Py_TYPE(theirs.ptr()) &&
           (is_constant(object_) || PyTuple_Check(object_.ptr()) || PyRange_Check(object_.ptr())) &&
           object_.equal(theirs);
  }

 private:
  py::handle object_;
};

// Torch converts a SymInt whose node is native, but not a SymFloat or a SymBool.

py::object symbolic_to_python(py::handle type, const c10::SymNode& node) {
  const auto* wrapper = dynamic_cast<const torch::impl::PythonSymNodeImpl*>(node.get());
  return type(wrapper != nullptr ? borrow(wrapper->getPyObj()) : py::cast(node));
}

c10::SymNode node_of(py::handle number) {
  py::object node = number.attr("node");
  if (py::isinstance<c10::SymNodeImpl>(node)) return node.cast<c10::SymNode>();
  return c10::make_intrusive<torch::impl::PythonSymNodeImpl>(std::move(node));
}

template <class Sequence>
py::object sequence_to_python(c10::ArrayRef<c10::IValue> items) {
  Sequence result(items.size());
  for (size_t i = 0; i < items.size(); ++i) result[i] = to_python(items[i]);
  return result;
}

c10::IValue sequence_to_ivalue(py::handle sequence) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const py::handle item : sequence) list.push_back(to_ivalue(item));
  if (PyList_CheckExact(sequence.ptr())) return list;
  return c10::ivalue::Tuple::create(list.vec());
}

}  // namespace

py::handle tensor_type() { return THPVariableClass; }

bool is_tensor(py::handle object) { return is_instance(object, tensor_type()); }

const at::Tensor& as_tensor(py::handle tensor) { return THPVariable_Unpack(tensor.ptr()); }

py::handle python_object_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

py::object to_python(const at::Tensor& tensor) { return own(THPVariable_Wrap(tensor)); }

py::object to_python(const at::Tensor& tensor, py::handle type) {
  return own(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(type.ptr())));
}

py::object to_python(c10::ScalarType dtype) { return py::cast(dtype); }

py::object to_python(c10::Layout layout) {
  return borrow(reinterpret_cast<PyObject*>(torch::getTHPLayout(layout)));
}

py::object to_python(c10::MemoryFormat format) { return py::cast(format); }

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return to_python(value.toTensor());
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isSymFloat())
    return symbolic_to_python(torch::get_symfloat_class(), value.toSymFloat().toSymNodeImpl());
  if (value.isSymBool())
    return symbolic_to_python(torch::get_symbool_class(), value.toSymBool().toSymNodeImpl());
  if (value.isScalar()) return py::cast(value.toScalar());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::cast(value.toDevice());
  if (value.isGenerator()) return py::cast(value.toGenerator());
  if (value.isList()) return sequence_to_python<py::list>(value.toListRef());
  if (value.isTuple())
    return sequence_to_python<py::tuple>(value.toTupleRef().elements().asArrayRef());
  TORCH_CHECK_TYPE(value.isPyObject(), "fxx cannot show a ", value.tagKind(), " in Python");
  return borrow(value.toPyObject());
}

py::object constant_to_python(const Argument& constant) {
  return constant.visit([]<class T>(const T& value) -> py::object {
    if constexpr (std::is_same_v<T, Node*> || std::is_same_v<T, Sequence>) {
      throw py::type_error("this argument is no constant");
    } else {
      return to_python(value);
    }
  });
}

c10::IValue to_ivalue(py::handle object) {
  PyObject* raw = object.ptr();
  if (is_tensor(object)) return as_tensor(object);
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyLong_CheckExact(raw)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(raw, &overflow);
    if (overflow == 0) return value;
  }
  if (PyUnicode_CheckExact(raw)) {
    if (PyUnicode_AsUTF8(raw) != nullptr) return object.cast<std::string>();
    PyErr_Clear();  // It has a lone surrogate.
  }
  if (PyComplex_CheckExact(raw))
    return c10::complex<double>(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  if (PyTuple_CheckExact(raw) || PyList_CheckExact(raw)) return sequence_to_ivalue(object);
  if (torch::is_symint(object)) return object.cast<c10::SymInt>();
  if (torch::is_symfloat(object)) return c10::SymFloat(node_of(object));
  if (torch::is_symbool(object)) return c10::SymBool(node_of(object));
  if (is_instance(object, THPGeneratorClass)) return reinterpret_cast<THPGenerator*>(raw)->cdata;
  return c10::intrusive_ptr<c10::ivalue::PyObjectHolder>(c10::make_intrusive<HeldObject>(object));
}

Argument to_constant(py::handle object) {
  PyObject* raw = object.ptr();
  if (THPDtype_Check(raw)) return reinterpret_cast<THPDtype*>(raw)->scalar_type;
  if (THPLayout_Check(raw)) return reinterpret_cast<THPLayout*>(raw)->layout;
  if (THPMemoryFormat_Check(raw)) return reinterpret_cast<THPMemoryFormat*>(raw)->memory_format;
  if (THPDevice_Check(raw)) return c10::IValue(reinterpret_cast<THPDevice*>(raw)->device);
  return to_ivalue(object);
}

py::object python_twin(const at::Tensor& fake, py::handle real) {
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  if (is_pytorchs_fake(as_tensor(real)))
    return to_python(fake, py::isinstance(real, parameter) ? parameter : tensor_type());
  py::object twin = to_python(fake, py::type::handle_of(real));
  PyObject* const* attributes = _PyObject_GetDictPtr(real.ptr());
  if (attributes != nullptr && *attributes != nullptr && PyDict_GET_SIZE(*attributes) > 0) {
    check(PyObject_GenericSetDict(twin.ptr(), own(PyDict_Copy(*attributes)).ptr(), nullptr));
  }
  return twin;
}

bool is_symbolic_number(py::handle object) {
  return is_instance(object, torch::get_symint_class()) ||
         is_instance(object, torch::get_symfloat_class()) ||
         is_instance(object, torch::get_symbool_class());
}

bool is_constant(py::handle object) { return py::isinstance(object, hooks().CONSTANT_TYPES); }

void run_without_gil(c10::function_ref<void()> work) {
  torch::PyWarningHandler warnings;
  try {
    const py::gil_scoped_release released;
    work();
  } catch (...) {
    warnings.set_in_exception();
    throw;
  }
}

const PythonFunction::Names& PythonFunction::names() const {
  const py::gil_scoped_acquire gil;
  if (!names_) {
    const py::tuple names = hooks().describe_function(callable_);
    if (!names_)
      names_ = {py::str(names[0]), py::str(names[1])};  // Another thread may have been quicker.
  }
  return *names_;
}

bool PythonFunction::equals(const HostFunction& other) const {
  const py::object& theirs = static_cast<const PythonFunction&>(other).callable_;
  // A bound method is a new object each time.
  return callable_.is(theirs) ||
         ((PyMethod_Check(callable_.ptr()) || PyCFunction_Check(callable_.ptr())) &&
          callable_.equal(theirs));
}

c10::IValue PythonFunction::call(Stack arguments) const {
  const py::gil_scoped_acquire gil;
  const size_t positional = arguments.size() - keywords_.size();
  py::tuple args(positional);
  const py::dict kwargs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i < positional) {
      args[i] = to_python(arguments[i]);
    } else {
      kwargs[keywords_[i - positional]] = to_python(arguments[i]);
    }
  }
  return to_ivalue(call_python(callable_, args, kwargs));
}

}  // namespace fxx
