// Follows the user's Python while a model is recorded, for what never reaches PyTorch: what the
// code can change, `is` between tensors, and what it makes of dynamic sizes.
//
// Stepping through instructions is slow. So the first recording steps only through the functions
// whose code calls for it, and says if that was not enough. A replay steps through all of them.
#pragma once

#include "fxx/python/cpython/call_watch.h"
#include "fxx/python/export/watch/outer_state.h"
#include "fxx/python/export/watch/sizes_as_ints.h"
#include "fxx/python/export/watch/trial_calls.h"

namespace fxx {

class Watcher final : private CallObserver, private Observer {
 public:
  enum class Run : uint8_t {
    First,
    Audited,  ///< The first, while another observer steps through it.
    Replay,   ///< What it would print, log or write is left out.
  };

  /// `trials` may be null.
  Watcher(Run run, OuterState& outer_state, const Snapshot& model, TrialCalls* trials)
      : run_(run), outer_state_(outer_state), model_(model), trials_(trials) {}

  py::object watch(c10::function_ref<py::object()> call);
  void note_result(py::handle leaf) { sizes_.use(leaf); }
  bool needs_replay() const { return has_missed_steps_ || sizes_.has_loose_text(); }

 private:
  void begin(const Frame& frame) override;
  void end(const _PyInterpreterFrame* frame) noexcept override;
  bool watches(py::handle code) override;
  void before(Step& step) override;
  void note_channel(const Frame& frame);
  bool may_ask_program(const Step& step) const;
  void refuse_consumption(Step& step);
  bool fills_own_queue(py::handle receiver) const;

  Run run_;
  OuterState& outer_state_;
  const Snapshot& model_;
  TrialCalls* trials_;
  Callees callees_;
  SizesAsInts sizes_{callees_};
  std::unique_ptr<Stepper> stepper_;
  const _PyInterpreterFrame* stepped_frame_ = nullptr;
  std::set<const PyObject*> own_channels_;  ///< Files and queues that the call has made.
  bool has_missed_steps_ = false;
};

}  // namespace fxx
