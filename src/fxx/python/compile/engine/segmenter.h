// The frames of a capture, as far as breaks concern them.
//
// A frame can be resumed if its caller will do nothing in C with its outcome. So it can after a
// plain call, also through modules, methods and partials, but not as the `key` of `sorted`.
#pragma once

#include "fxx/python/compile/cache/cache.h"
#include "fxx/python/compile/effects/side_effects.h"
#include "fxx/python/cpython/stepper.h"

namespace fxx::compile {

class Segmenter {
 public:
  Segmenter(ResumePoints& places, Heap& heap, SideEffects& side_effects)
      : places_(places), heap_(heap), side_effects_(side_effects) {}

  /// The frames of the call so far, outermost first.
  std::vector<Frame> frames() const;
  bool is_base(const Frame& frame) const { return frame.raw == base_.raw; }

  /// The outcome of `callee`, a function or a generator, will be that of the call in `caller`.
  /// A null one says that it will not.
  void link(const Frame& caller, py::handle callee) { links_[caller.raw] = callee.ptr(); }
  /// `step` begins a handler.
  void note_catch(const Step& step);
  bool is_in_handler() const;

  /// The engine is about to put something else in a slot of the stack, for one instruction.
  void save_operand(const Step& step, int depth);
  void forget_operands() { operands_.clear(); }

  /// The frames before the present instruction, or nothing if some of them cannot be resumed.
  std::optional<Continuation> snapshot() const;
  /// The innermost instruction under way at which the call could have broken, or null.
  const ResumePoint* last_chance() const;
  /// The frames that can be resumed.
  std::vector<const _PyInterpreterFrame*> resumable() const;

  // A segment that begins after a break reads its slots only as the program does. The rest it hands
  // on unseen, so they need no guards.

  void begin_at(const Continuation& start);
  /// Control is about to come back to a frame of the start.
  void enter(const Frame& frame);
  void leave();
  bool is_entered(const Frame& frame) const { return frame.raw == entered_.raw; }
  void use_variables(const Step& step);
  /// Whether a slot of a snapshot still holds what it held at the start.
  bool is_handed_on(size_t slot) const { return slot < handed_on_.size() && handed_on_[slot]; }
  /// Whether a frame held this object when the segment began.
  bool began_with(py::handle object) const {
    return std::ranges::any_of(start_slots_, [&](py::handle slot) { return slot.is(object); });
  }

 private:
  /// A place for each resumable frame but the innermost, which waits for none.
  std::vector<const ResumePoint*> waiting_places(const std::vector<Frame>& frames,
                                                 size_t& depth) const;
  std::optional<Wait> wait_of(const Frame& caller, const Frame& callee) const;
  void read_slot(size_t slot);

  ResumePoints& places_;
  Heap& heap_;
  SideEffects& side_effects_;
  Frame base_ = Frame::current();
  py::object handled_at_start_ = py::reinterpret_steal<py::object>(PyErr_GetHandledException());
  ska::flat_hash_map<const _PyInterpreterFrame*, const PyObject*> links_;
  std::pair<const _PyInterpreterFrame*, int> catcher_;  ///< With the offset that raised.
  c10::SmallVector<std::pair<int, py::object>, 2> operands_;

  std::vector<const ResumePoint*> start_;  ///< Those of its frames that have not ended.
  std::span<const py::object> start_slots_;
  Frame entered_;
  std::vector<bool> handed_on_;
};

}  // namespace fxx::compile
