#include "fxx/python/cpython/patch.h"

#include <algorithm>
#include <array>
#include <utility>

namespace fxx {
namespace {

// C functions carry no closure, so each patch gets entry points of its own, made by a template.
constexpr size_t kMaxPatches = 160;
std::array<Patch*, kMaxPatches> patches;
size_t patch_count = 0;

struct EntryPoints {
  PyCFunction one_or_no_argument;
  PyCFunction positional_arguments;
  PyCFunctionWithKeywords any_arguments;
  objobjargproc assign_item;
  vectorcallfunc vector;
  getter get;
  setter set;
};

py::tuple pack(PyObject* argument) {
  return argument != nullptr ? py::make_tuple(py::handle(argument)) : py::tuple();
}

int status_of(PyObject* result) {
  Py_XDECREF(result);
  return result != nullptr ? 0 : -1;
}

PyObject* divert_vector(const Patch& patch, PyObject* const* values, size_t flags,
                        PyObject* names) {
  py::tuple args(PyVectorcall_NARGS(flags));
  for (size_t i = 0; i < args.size(); ++i) args[i] = py::handle(values[i]);
  values += args.size();
  if (names == nullptr) return patch.divert({}, std::move(args), {});
  const py::dict kwargs;
  for (const py::handle name : py::handle(names)) kwargs[name] = py::handle(*values++);
  return patch.divert({}, std::move(args), kwargs);
}

template <size_t kIndex>
constexpr EntryPoints kEntryPoints = {
    [](PyObject* self, PyObject* arg) { return patches[kIndex]->divert(self, pack(arg), {}); },
    [](PyObject* self, PyObject* args) {
      return patches[kIndex]->divert(self, borrow<py::tuple>(args), {});
    },
    [](PyObject* self, PyObject* args, PyObject* kwargs) {
      return patches[kIndex]->divert(self, borrow<py::tuple>(args), kwargs);
    },
    [](PyObject* self, PyObject* key, PyObject* value) {
      py::tuple args =
          value != nullptr ? py::make_tuple(py::handle(key), py::handle(value)) : pack(key);
      return status_of(patches[kIndex]->divert(self, std::move(args), {}));
    },
    [](PyObject*, PyObject* const* values, size_t flags, PyObject* names) {
      return divert_vector(*patches[kIndex], values, flags, names);
    },
    [](PyObject* self, void*) { return patches[kIndex]->divert(self, py::tuple(), {}); },
    [](PyObject* self, PyObject* value, void*) {
      return status_of(patches[kIndex]->divert(self, pack(value), {}));
    },
};

const EntryPoints& entry_points(size_t index) {
  static constexpr auto kAll = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::array{kEntryPoints<kIndices>...};
  }(std::make_index_sequence<kMaxPatches>());
  return kAll.at(index);
}

PyObject* item_or_null(const py::tuple& args, size_t index) {
  return index < args.size() ? PyTuple_GET_ITEM(args.ptr(), index) : nullptr;
}

/// Replaces the function pointer at `slot`. `call` calls the one that was there.
template <class Function, class Call>
class PointerPatch final : public Patch {
 public:
  PointerPatch(Function* slot, Function replacement, Call call)
      : slot_(slot), original_(*slot), replacement_(replacement), call_(std::move(call)) {}

  void install() override { original_ = std::exchange(*slot_, replacement_); }
  void remove() override { *slot_ = original_; }
  py::object call_original(py::handle self, const py::tuple& args,
                           py::handle kwargs) const override {
    return call_(original_, self.ptr(), args, kwargs.ptr());
  }

 private:
  Function* slot_;
  Function original_;
  Function replacement_;
  Call call_;
};

/// Puts a Python callable in the place of another. That calls `entry_`.
class StandInPatch : public Patch {
 public:
  py::object call_original(py::handle /*self*/, const py::tuple& args,
                           py::handle kwargs) const override {
    return call_python(original_, args, kwargs);
  }

 protected:
  explicit StandInPatch(const EntryPoints& entries)
      : definition_{"intercepted", function_cast<PyCFunction>(entries.any_arguments),
                    METH_VARARGS | METH_KEYWORDS, nullptr} {}

  py::handle original() const override { return original_; }

  PyMethodDef definition_;
  py::object entry_ = own(PyCFunction_New(&definition_, nullptr));
  py::object original_;
  py::object replacement_;
};

/// Replaces an attribute of a module, or a method of a class.
class AttributePatch final : public StandInPatch {
 public:
  AttributePatch(py::handle owner, const std::string& name, const EntryPoints& entries)
      : StandInPatch(entries), owner_(owner), name_(name) {
    replacement_ = entry_;
    if (PyType_Check(owner.ptr())) replacement_ = own(PyInstanceMethod_New(replacement_.ptr()));
  }

  void install() override {
    original_ = owner_.attr(name_);
    stored_ = owner_.attr("__dict__")[name_];
    py::setattr(owner_, name_, replacement_);
  }
  void remove() override { py::setattr(owner_, name_, stored_); }

 private:
  bool is_stand_in(py::handle callable) const override {
    return callable.is(entry_) || callable.is(replacement_);
  }

  py::handle owner_;
  py::str name_;
  py::object stored_;  ///< As the owner holds it, before any descriptor has acted.
};

/// Replaces the code of a Python function, so that its other names are diverted too.
class CodePatch final : public StandInPatch {
 public:
  CodePatch(py::handle function, const EntryPoints& entries)
      : StandInPatch(entries), function_(borrow(function)) {
    original_ = own(PyFunction_New(PyFunction_GET_CODE(function.ptr()),
                                   PyFunction_GET_GLOBALS(function.ptr())));
    for (const char* name : {"__defaults__", "__kwdefaults__"})
      original_.attr(name) = function.attr(name);
    const py::object module =
        own(Py_CompileString("lambda *a, **k: 'entry'.__call__(*a, **k)", "<fxx>", Py_eval_input));
    const py::object code = module.attr("co_consts")[py::int_(0)];
    py::list constants(code.attr("co_consts"));
    constants[constants.attr("index")("entry")] = entry_;
    replacement_ = code.attr("replace")(
        py::arg("co_consts") = py::tuple(constants),
        py::arg("co_filename") = original_.attr("__code__").attr("co_filename"));
  }

  void install() override { function_.attr("__code__") = replacement_; }
  void remove() override { function_.attr("__code__") = original_.attr("__code__"); }

 private:
  bool is_stand_in(py::handle callable) const override {
    return callable.is(function_) && PyFunction_GET_CODE(callable.ptr()) == replacement_.ptr();
  }

  py::object function_;
};

Patch* patch_method(PyMethodDef* method, const EntryPoints& entries) {
  if ((method->ml_flags & (METH_NOARGS | METH_O)) != 0) {
    return new PointerPatch(&method->ml_meth, entries.one_or_no_argument,
                            [](PyCFunction f, PyObject* self, const py::tuple& args, PyObject*) {
                              return own(f(self, item_or_null(args, 0)));
                            });
  }
  if ((method->ml_flags & METH_VARARGS) == 0)
    throw std::logic_error(std::string("fxx cannot intercept this torch's ") + method->ml_name);
  if ((method->ml_flags & METH_KEYWORDS) == 0) {
    return new PointerPatch(&method->ml_meth, entries.positional_arguments,
                            [](PyCFunction f, PyObject* self, const py::tuple& args, PyObject*) {
                              return own(f(self, args.ptr()));
                            });
  }
  return new PointerPatch(
      &method->ml_meth, function_cast<PyCFunction>(entries.any_arguments),
      [](PyCFunction f, PyObject* self, const py::tuple& args, PyObject* kwargs) {
        return own(function_cast<PyCFunctionWithKeywords>(f)(self, args.ptr(), kwargs));
      });
}

Patch* patch_property(PyGetSetDef* property, bool assignment, const EntryPoints& entries) {
  if (!assignment) {
    return new PointerPatch(&property->get, entries.get,
                            [=](getter f, PyObject* self, const py::tuple&, PyObject*) {
                              return own(f(self, property->closure));
                            });
  }
  return new PointerPatch(&property->set, entries.set,
                          [=](setter f, PyObject* self, const py::tuple& args, PyObject*) {
                            check(f(self, item_or_null(args, 0), property->closure));
                            return py::none();
                          });
}

Patch* patch_subscript(PyMappingMethods* slots, bool assignment, const EntryPoints& entries) {
  if (!assignment) {
    return new PointerPatch(&slots->mp_subscript, entries.one_or_no_argument,
                            [](binaryfunc f, PyObject* self, const py::tuple& args, PyObject*) {
                              return own(f(self, item_or_null(args, 0)));
                            });
  }
  return new PointerPatch(&slots->mp_ass_subscript, entries.assign_item,
                          [](objobjargproc f, PyObject* self, const py::tuple& args, PyObject*) {
                            check(f(self, item_or_null(args, 0), item_or_null(args, 1)));
                            return py::none();
                          });
}

Patch* patch_constructor(PyTypeObject* type, const EntryPoints& entries) {
  return new PointerPatch(&type->tp_new, function_cast<newfunc>(entries.any_arguments),
                          [](newfunc f, PyObject* self, const py::tuple& args, PyObject* kwargs) {
                            return own(f(as_type(self), args.ptr(), kwargs));
                          });
}

/// A builtin function is hashed by its C pointer, so it is its `vectorcall` field that changes.
Patch* patch_function(py::handle function, const EntryPoints& entries) {
  return new PointerPatch(
      &reinterpret_cast<PyCFunctionObject*>(function.ptr())->vectorcall, entries.vector,
      [=](vectorcallfunc f, PyObject*, const py::tuple& args, PyObject* kwargs) {
        if (f != nullptr)
          return own(f(function.ptr(), items_of(args).data(), args.size(), nullptr));
        return own(PyCFunction_Type.tp_call(function.ptr(), args.ptr(), kwargs));
      });
}

Patch* choose_patch(py::handle owner, std::string name, const EntryPoints& entries) {
  const bool assignment = name.ends_with('=');
  if (assignment) name.pop_back();
  if (name == "()") return patch_constructor(as_type(owner), entries);
  if (name == "[]") return patch_subscript(as_type(owner)->tp_as_mapping, assignment, entries);
  if (name.ends_with("{}"))
    return new CodePatch(owner.attr(name.substr(0, name.size() - 2).c_str()), entries);
  const py::object found = owner.attr("__dict__").attr("get")(name);
  if (found.is_none()) return nullptr;
  const PyTypeObject* type = Py_TYPE(found.ptr());
  if (type == &PyMethodDescr_Type || type == &PyClassMethodDescr_Type) {
    return patch_method(reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method, entries);
  }
  if (type == &PyGetSetDescr_Type) {
    return patch_property(reinterpret_cast<PyGetSetDescrObject*>(found.ptr())->d_getset, assignment,
                          entries);
  }
  // The interpreter calls builtins of the other kinds without looking at that field.
  if (type == &PyCFunction_Type &&
      (PyCFunction_GetFlags(found.ptr()) & (METH_VARARGS | METH_NOARGS)) != 0) {
    return patch_function(found, entries);
  }
  return new AttributePatch(owner, name, entries);
}

}  // namespace

py::handle Intercepted::argument(size_t position, const char* keyword) const {
  if (PyObject* given = item_or_null(args, position)) return given;
  return kwargs ? PyDict_GetItemString(kwargs.ptr(), keyword) : nullptr;
}

py::object Intercepted::proceed(py::handle other_self, const py::tuple& other_args) const {
  return patch.call_original(other_self, other_args, kwargs);
}

Patch* Patch::create(py::handle owner, std::string_view name, Handler handler) {
  Patch* patch = choose_patch(owner, std::string(name), entry_points(patch_count));
  if (patch == nullptr) return nullptr;
  patch->name_ = name;
  patch->handler_ = handler;
  patches.at(patch_count++) = patch;
  return patch;
}

py::handle Patch::displaced_by(py::handle callable) {
  for (const Patch* patch : std::span(patches).first(patch_count)) {
    if (patch->is_stand_in(callable)) return patch->original();
  }
  return {};
}

bool Patch::has_displaced(py::handle function) {
  return std::ranges::any_of(std::span(patches).first(patch_count),
                             [&](const Patch* patch) { return patch->original().is(function); });
}

PyObject* Patch::divert(py::handle self, py::tuple args, py::handle kwargs) const noexcept {
  return guarded([&] { return handler_({*this, self, std::move(args), kwargs}); });
}

}  // namespace fxx
