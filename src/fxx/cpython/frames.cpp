#include "fxx/cpython/frames.h"

#include <algorithm>

namespace fxx {
namespace {

PyFrameObject* as_frame(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

/// File names may hold bytes that are not UTF-8.
std::string printable(py::handle text) {
  return own<py::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
}

class PythonCode final : public Code {
 public:
  PythonCode(py::object code, bool belongs_to_user)
      : code_(std::move(code)), belongs_to_user_(belongs_to_user) {}

  bool belongs_to_user() const override { return belongs_to_user_; }

  SourceLine line_at(int offset) const override {
    const py::gil_scoped_acquire gil;
    const py::object file = code_.attr("co_filename");
    const int number = line_number(offset);
    const py::object text = py::module_::import("linecache").attr("getline")(file, number);
    return {printable(file), number, printable(code_.attr("co_qualname")),
            printable(text.attr("strip")())};
  }

 private:
  struct Span {
    int end;
    int line;
  };

  /// CPython scans its table from the start each time, which is quadratic for generated code.
  int line_number(int offset) const {
    if (spans_.empty()) {
      std::vector<Span> spans;
      for (const py::handle entry : code_.attr("co_lines")()) {
        const auto fields = borrow<py::tuple>(entry);
        spans.push_back({fields[1].cast<int>(), fields[2].is_none() ? 0 : fields[2].cast<int>()});
      }
      spans_ = std::move(spans);
    }
    const auto span = std::ranges::upper_bound(spans_, offset, {}, &Span::end);
    return span != spans_.end() ? span->line : 0;
  }

  py::object code_;
  bool belongs_to_user_;
  mutable std::vector<Span> spans_;
};

}  // namespace

py::object Frame::code() const {
  return own(reinterpret_cast<PyObject*>(PyFrame_GetCode(as_frame(frame))));
}

py::object Frame::local(py::handle name) const {
#if PY_VERSION_HEX >= 0x030C0000
  return own(PyFrame_GetVar(as_frame(frame), name.ptr()));
#else
  return own(PyFrame_GetLocals(as_frame(frame)))[name];
#endif
}

py::handle current_frame() { return reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

std::vector<Frame> frames_below(py::handle base) {
  std::vector<Frame> frames;
  frames.reserve(32);
  for (py::object frame = borrow(current_frame()); frame && !frame.is(base);) {
    PyFrameObject* caller = PyFrame_GetBack(as_frame(frame));
    const int offset = PyFrame_GetLasti(as_frame(frame));
    frames.push_back({std::move(frame), offset});
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(caller));
  }
  std::ranges::reverse(frames);
  return frames;
}

std::vector<Frame> frames_of(const py::error_already_set& error) {
  std::vector<Frame> frames;
  for (py::object entry = error.trace(); entry && !entry.is_none(); entry = entry.attr("tb_next")) {
    frames.push_back({entry.attr("tb_frame"), entry.attr("tb_lasti").cast<int>()});
  }
  return frames;
}

std::shared_ptr<const Code> describe_code(py::object code, bool belongs_to_user) {
  return std::make_shared<PythonCode>(std::move(code), belongs_to_user);
}

}  // namespace fxx
