// A continuation as real frames, which CPython runs one at a time.
//
// To run a single instruction, a frame is lent a copy of its code in which every other instruction
// is a `yield`. Wherever the instruction leads, to the next one, a jump's target or a handler, the
// frame stops there. So no opcode needs a second implementation.
#pragma once

#include <optional>

#include "fxx/python/cpython/continuation.h"

namespace fxx {

class ResumedFrames {
 public:
  ResumedFrames(ResumePoints& places, const Continuation& from);
  ResumedFrames(const ResumedFrames&) = delete;
  ResumedFrames& operator=(const ResumedFrames&) = delete;
  /// The frames that are left end without running their handlers.
  ~ResumedFrames();

  /// Runs the innermost frame until it returns, yields or raises, and hands that to its caller.
  void finish_frame();
  /// Runs one instruction, or takes a pending exception to the next handler.
  void step();
  /// Makes an exception arise in the innermost frame.
  void raise(const py::error_already_set& error) { error_ = error; }
  /// Runs on until a continuation can hold the frames: no exception is on its way or being handled,
  /// and the program has kept no frame object.
  void settle();

  bool is_done() const { return hosts_.empty(); }
  /// What the outermost frame returned or raised.
  py::object take_result();
  Continuation freeze() const;

  const ResumePoint& place() const { return *hosts_.back().place; }
  Frame innermost() const;

 private:
  struct Host {
    py::object generator;
    const ResumePoint* place;
  };

  py::object evaluate();
  void hand_over(py::object outcome, bool yielded);
  void move_to(int offset);
  bool is_in_handler() const;
  bool is_held() const;

  ResumePoints& places_;
  c10::SmallVector<Host, 8> hosts_;
  std::optional<py::error_already_set> error_;
  py::object result_;
};

}  // namespace fxx
