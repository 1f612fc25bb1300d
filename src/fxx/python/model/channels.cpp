#include "fxx/python/model/channels.h"

#include <sys/stat.h>

#include <algorithm>

#include "fxx/ir/words.h"

namespace fxx {
namespace {

/// The base classes, as `tp_name` has them.
constexpr Words kChannels(
    "_io._IOBase _socket.socket _queue.SimpleQueue Queue SimpleQueue _ConnectionBase BaseProxy");
constexpr Words kPackages("_io _socket _queue queue asyncio multiprocessing");
constexpr Words kReadingMethods(
    "get get_nowait recv recv_into recv_bytes recv_bytes_into recvfrom recvfrom_into recvmsg "
    "read read1 readall readinto readline readlines __next__");
/// They read the stream that they are given.
constexpr Words kReadingFunctions(
    "load loadtxt fromfile reader next iter list tuple map zip enumerate islice");
constexpr Words kRunningFunctions("run call check_output getoutput getstatusoutput communicate");

bool is_channel_class(py::handle type) {
  if (!kChannels.contains(as_type(type)->tp_name)) return false;
  const std::string module = py::str(type.attr("__module__"));
  return kPackages.contains(module.substr(0, module.find('.')));
}

bool is_stream(py::handle value) { return PyIter_Check(value.ptr()) != 0 && is_channel(value); }

/// Whether the system makes up its contents, as for `/dev/urandom` or `/proc/uptime`.
bool is_generated(py::handle stream) {
  const int descriptor = PyObject_AsFileDescriptor(stream.ptr());
  if (descriptor < 0) PyErr_Clear();  // It is in memory.
  struct stat status = {};
  return descriptor >= 0 && fstat(descriptor, &status) == 0 &&
         (!S_ISREG(status.st_mode) || status.st_size == 0);
}

/// A socket, a proxy or a pipe's stream may be new, and its other end is still someone else's.
py::handle identity_of(py::handle channel) {
  const bool is_connected =
      is_stream(channel) ? !py::bool_(channel.attr("closed")) &&
                               (!py::bool_(channel.attr("seekable")()) || is_generated(channel))
                         : py::hasattr(channel, "recv") || py::hasattr(channel, "_callmethod");
  return is_connected ? Py_None : channel;
}

std::string_view name_of_callee(py::handle callee) {
  PyObject* raw = callee.ptr();
  if (PyCFunction_Check(raw)) return reinterpret_cast<PyCFunctionObject*>(raw)->m_ml->ml_name;
  if (PyType_Check(raw)) return _PyType_Name(as_type(raw));
  const py::handle name = PyFunction_Check(raw)
                              ? reinterpret_cast<PyFunctionObject*>(raw)->func_name
                          : Py_IS_TYPE(raw, &PyMethodDescr_Type) ? PyDescr_NAME(raw)
                                                                 : nullptr;
  return name ? name.cast<std::string_view>() : "";
}

}  // namespace

bool is_channel(py::handle value) {
  return std::ranges::any_of(items_of(Py_TYPE(value.ptr())->tp_mro), is_channel_class);
}

bool runs_program(py::handle function) {
  if (!PyFunction_Check(function.ptr())) return false;
  const py::handle module = PyFunction_GET_MODULE(function.ptr());
  return module && module.equal(py::str("subprocess")) &&
         kRunningFunctions.contains(name_of_callee(function));
}

py::handle channel_read_by(const Step& step) {
  static const py::handle input = import_forever("builtins", "input");
  static const py::handle read = import_forever("posix", "read");
  static const py::handle readv = import_forever("posix", "readv");
  const Touch touch = step.instruction().touch;
  if (touch == Touch::Iterate) return is_stream(step.peek()) ? identity_of(step.peek()) : nullptr;
  if (touch != Touch::Call && touch != Touch::CallSpread) return nullptr;
  const Step::CallOperands call = step.call();
  if (call.function.is(input) || call.function.is(read) || call.function.is(readv) ||
      runs_program(call.function))
    return Py_None;
  const py::handle receiver = call.receiver();
  const std::string_view name = name_of_callee(call.function);
  if (receiver && kReadingMethods.contains(name) && is_channel(receiver))
    return identity_of(receiver);
  const auto* stream = std::ranges::find_if(call.values, is_stream);
  return stream != call.values.end() && kReadingFunctions.contains(name) ? identity_of(*stream)
                                                                         : nullptr;
}

}  // namespace fxx
