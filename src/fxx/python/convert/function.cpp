#include "fxx/python/convert/function.h"

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx {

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
