// Notes what a model reads from the Python object of a tensor argument: its class, and attributes
// that the caller has set on it. Neither reaches the dispatcher, and either may differ next time.
#pragma once

#include "fxx/python/cpython/python.h"
#include "fxx/record/program.h"

namespace fxx {

/// While it lives, attribute lookups on the classes of the arguments go through it.
class ArgumentAttributes {
 public:
  ArgumentAttributes();
  ArgumentAttributes(const ArgumentAttributes&) = delete;
  ArgumentAttributes& operator=(const ArgumentAttributes&) = delete;
  ~ArgumentAttributes();

  /// `fake` is what the model gets in the place of `example`.
  void watch(py::handle fake, py::handle example);
  /// The user's code asks for `tensor.name`. Nothing happens unless that is an argument.
  static void note(py::handle tensor, py::handle name);

 private:
  static PyObject* get_attribute(PyObject* tensor, PyObject* name);

  std::vector<std::pair<py::object, py::handle>> arguments_;  ///< Fakes and their examples.
  std::vector<py::object> types_;
};

/// How `tensor` differs from the example of an `Attribute` condition, if it does.
std::optional<std::string> changed_attribute(const Condition& condition, py::handle tensor);

}  // namespace fxx
