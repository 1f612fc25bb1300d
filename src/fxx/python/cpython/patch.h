// Diverts calls of a Python function, method, property or subscript to a C++ handler.
//
// Functions written in C are diverted by swapping the pointer inside them, not the attribute that
// names them. So aliases made earlier are diverted too, the function keeps its identity for tables
// that list it, and CPython keeps what it has cached about `torch.Tensor`.
#pragma once

#include <memory>
#include <string_view>

#include "fxx/python/cpython/python.h"

namespace fxx {

class Patch;

/// A diverted call. A getter has no arguments, and a setter has its value.
struct Intercepted {
  const Patch& patch;
  py::handle self;  ///< Null for a plain function.
  py::tuple args;
  py::handle kwargs;  ///< May be null.

  /// Null if it was not given.
  py::handle argument(size_t position, const char* keyword) const;

  /// Makes the call as if it had not been diverted.
  py::object proceed() const { return proceed(self, args); }
  py::object proceed(py::handle other_self, const py::tuple& other_args) const;
};

class Patch {
 public:
  using Handler = py::object (*)(const Intercepted&);

  /// A patch for `owner.name`, where `()` names the constructor, `[]` subscripts, a final `=`
  /// assignments and a final `{}` the body of a Python function without a closure. Null if there is
  /// no such attribute. It is not installed yet, and it is never freed: copies of its entry point
  /// may be called at any later time.
  static Patch* create(py::handle owner, std::string_view name, Handler handler);

  /// The function in whose place a patch has put `callable`, or null. Other threads than the one
  /// that wanted the patch meet it too.
  static py::handle displaced_by(py::handle callable);
  static bool has_displaced(py::handle function);

  virtual ~Patch() = default;
  virtual void install() = 0;
  virtual void remove() = 0;
  virtual py::object call_original(py::handle self, const py::tuple& args,
                                   py::handle kwargs) const = 0;

  const std::string& name() const { return name_; }
  /// Runs the handler, and returns as a C function of Python's does.
  PyObject* divert(py::handle self, py::tuple args, py::handle kwargs) const noexcept;

 private:
  virtual bool is_stand_in(py::handle /*callable*/) const { return false; }
  virtual py::handle original() const { return {}; }

  std::string name_;
  Handler handler_ = nullptr;
};

}  // namespace fxx
