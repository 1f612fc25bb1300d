#include "fxx/export/python_function.h"

#include "fxx/export/python_values.h"

namespace fxx {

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
  return to_ivalue(own(PyObject_Call(callable_.ptr(), args.ptr(), kwargs.ptr())));
}

}  // namespace fxx
