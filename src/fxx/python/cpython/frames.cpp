#include "fxx/python/cpython/frames.h"

#include <algorithm>

#include "fxx/python/cpython/internals.h"

namespace fxx {
namespace {

/// Skips the frames that CPython makes for itself or has not finished setting up.
Frame first_complete(_PyInterpreterFrame* raw) {
  while (raw != nullptr && _PyFrame_IsIncomplete(raw)) raw = raw->previous;
  if (raw == nullptr) return {};
  return {raw, internals::code_of(raw), _PyInterpreterFrame_LASTI(raw) * 2};
}

/// File names may hold bytes that are not UTF-8.
std::string printable(py::handle text) {
  return own<py::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
}

class PythonCode final : public Code {
 public:
  PythonCode(py::object code, bool belongs_to_user)
      : code_(std::move(code)), belongs_to_user_(belongs_to_user) {}
  PythonCode(const PythonCode&) = delete;
  PythonCode& operator=(const PythonCode&) = delete;
  /// A node of autograd may be the last to hold a graph, and is dropped without the GIL.
  ~PythonCode() override {
    const PyGILState_STATE gil = PyGILState_Ensure();
    code_.release().dec_ref();
    PyGILState_Release(gil);
  }

  bool belongs_to_user() const override { return belongs_to_user_; }

  SourceLine line_at(int offset) const override {
    const py::gil_scoped_acquire gil;
    const py::object file = code_.attr("co_filename");
    const int number = line_number(offset);
    const py::object text = import_module("linecache").attr("getline")(file, number);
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

Frame Frame::current() { return first_complete(internals::innermost_frame()); }

Frame Frame::caller() const { return first_complete(raw->previous); }

py::handle Frame::slot(int index) const { return internals::slots_of(raw)[index].get(); }

bool Frame::counts(int index) const { return internals::slots_of(raw)[index].is_counted(); }

void Frame::set_slot(int index, py::object value) const {
  internals::slots_of(raw)[index].replace(std::move(value));
}

py::handle Frame::local(int index) const {
  const py::handle held = slot(index);
  return held && PyCell_Check(held.ptr()) ? PyCell_GET(held.ptr()) : held;
}

py::handle Frame::globals() const { return raw->f_globals; }

py::handle Frame::builtins() const { return raw->f_builtins; }

py::handle Frame::function() const { return internals::function_of(raw); }

py::handle Frame::generator() const {
  const int flags = as_code(code)->co_flags;
  if ((flags & CO_GENERATOR) == 0 || raw->owner != FRAME_OWNED_BY_GENERATOR) return {};
  return internals::generator_of(raw);
}

bool Frame::is_of_plain_function_or_generator() const {
  const int flags = as_code(code)->co_flags;
  return (flags & CO_OPTIMIZED) != 0 && (flags & (CO_COROUTINE | CO_ASYNC_GENERATOR)) == 0;
}

int Frame::line() const { return PyCode_Addr2Line(as_code(code), offset); }

void frames_below(const Frame& base, std::vector<Frame>& frames) {
  frames.clear();
  for (Frame f = Frame::current(); f.raw != nullptr && f.raw != base.raw; f = f.caller()) {
    frames.push_back(f);
  }
  std::ranges::reverse(frames);
}

std::vector<Frame> frames_of(const py::error_already_set& error) {
  std::vector<Frame> frames;
  for (py::object entry = error.trace(); entry && !entry.is_none(); entry = entry.attr("tb_next")) {
    const auto* trace = reinterpret_cast<PyTracebackObject*>(entry.ptr());
    _PyInterpreterFrame* raw = trace->tb_frame->f_frame;
    frames.push_back({raw, internals::code_of(raw), trace->tb_lasti});
  }
  return frames;
}

std::shared_ptr<const Code> describe_code(py::object code, bool belongs_to_user) {
  return std::make_shared<PythonCode>(std::move(code), belongs_to_user);
}

}  // namespace fxx
