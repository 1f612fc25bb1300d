// Shows an observer each instruction that this thread is about to run, and lets it change the
// operands. CPython itself still runs the instruction, so the language's semantics are its own, and
// debuggers keep working. Nothing is patched, and other threads see no difference.
//
// 3.11 reports instructions to a trace function, and later versions through `sys.monitoring`.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <functional>
#include <memory>
#include <optional>

#include "fxx/python/cpython/step.h"

namespace fxx {

class Observer {
 public:
  virtual ~Observer() = default;
  /// Asked once for each function.
  virtual bool watches(py::handle code) = 0;
  /// Whether it cares about calls that begin now.
  virtual bool wants_new_frames() const { return true; }
  /// Python code that this calls is not watched. An exception arises at the instruction.
  virtual void before(Step& step) = 0;
};

class Stepper {
 public:
  /// Watches the functions that this thread calls from now on.
  explicit Stepper(Observer& observer);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper();

  /// Calls `then` with the step after `step`, unless `step` raises or jumps.
  void after(const Step& step, std::function<void(Step&)> then);

  /// Lets this thread's stepper, if it is on, see the frame of a generator that goes on from the
  /// middle of its code.
  static void take_in(py::handle generator);
  /// Shows no more of the call that `step` belongs to, which must not be a generator's.
  void skip_frame(const Step& step);
  /// Shows nothing more, so that the rest of the program runs at full speed.
  void stop();
  /// Whether a debugger, or another tool that follows lines, is watching this thread.
  static bool under_debugger();

  struct Position {
    _PyInterpreterFrame* frame = nullptr;
    const Bytecode* code = nullptr;
    const Instruction* instruction = nullptr;
  };
  /// The latest instruction that was shown.
  const Position& position() const { return position_; }

  /// Turns this thread's stepper, if it has one, off or on for as long as it lives.
  class Switch {
   public:
    explicit Switch(bool on);
    Switch(const Switch&) = delete;
    Switch& operator=(const Switch&) = delete;
    ~Switch();

   private:
    bool was_on_;
  };
  static bool is_on();

 private:
  friend class Connection;
  struct Pending {
    _PyInterpreterFrame* frame;
    const Instruction* expected;
    std::function<void(Step&)> then;
  };

  /// Null if the function is not watched.
  const Bytecode* decoded(py::handle code);
  void show(const Frame& frame);

  Observer& observer_;
  Stepper* outer_;
  Switch on_{true};
  ska::flat_hash_map<const PyObject*, std::pair<py::object, std::unique_ptr<const Bytecode>>>
      codes_;
  Position position_;
  std::vector<Pending> pending_;
  const _PyInterpreterFrame* skipped_ = nullptr;
  int tracing_depth_;  ///< At a debugger's prompt, events are held back.
  std::unique_ptr<class Connection> connection_;
};

}  // namespace fxx
