// The recordings that one export makes of a model.
#pragma once

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/source_locator.h"
#include "fxx/python/export/capture/capture.h"
#include "fxx/python/export/watch/outer_state.h"
#include "fxx/python/export/watch/trial_calls.h"

namespace fxx {

/// What they share.
struct ExportJob {
  py::handle model;
  py::tuple args;
  py::dict kwargs;
  const CaptureOptions& options;
  SourceLocator locator;
  OuterState outer_state;
  std::optional<Origin> pinned_origin;             ///< While it is set, `origin` gives it.
  std::shared_ptr<const Annotations> annotations;  ///< The latest, which nodes share.
  std::string suggested_fixes;                     ///< For `dynamic_shapes`.

  /// Where the model is. It takes the GIL.
  Origin origin();
};

/// How the example is passed to the model.
struct Scenario {
  bool grad_mode;
  bool inference_mode;
  /// Nothing leaves each as it is.
  std::optional<bool> arguments_require_grad;
  std::optional<bool> parameters_require_grad;
  std::optional<bool> arguments_are_leaves;
  /// For a leaf of the arguments, an earlier one that is the same tensor.
  std::map<size_t, size_t> ties;
  /// For each dynamic dimension, the size that answers the model's questions. Empty for the user's.
  std::vector<int64_t> sizes;

  bool operator==(const Scenario&) const = default;
};

/// The model has asked about dynamic sizes, and could have gone on with either answer.
struct SizeBranch {
  c10::Scalar question;
  bool answer;
  size_t position;  ///< How many assumptions came before it.
  /// Why the program would not be what the user has declared, if it lacked the other way.
  std::optional<Refusal> objection;
  std::string suggested_fixes;
};

struct Recording {
  PythonProgram program;          ///< Its conditions are all that the model asked.
  std::vector<py::object> state;  ///< A tensor for each input that is state.
  std::vector<at::Tensor>
      arguments;  ///< The example's leaves. Undefined for those that are no tensors.
  std::vector<std::string> dropped_effects;
  std::vector<Refusal> draft_failures;
  std::vector<SizeBranch> branches;
  /// The name of some Python state that the call has changed.
  std::optional<std::string> change;
  /// Of the lists and deques whose items it has moved or taken. Each may get its turn later.
  size_t longest_sequence = 0;
  bool needs_replay = false;
};

/// Several calls in a row, in one graph without an output.
struct CallSequence {
  struct RecordedCall {
    std::vector<const Node*> arguments;
    Arguments results;
    /// By the tensor that the model held at first, what it holds in its place after the call.
    std::map<const PyObject*, Node*> rebound;
    const Node* last;
  };

  Recording recording;
  std::vector<RecordedCall> calls;
  std::optional<py::error_already_set> failure;  ///< Of the call after those.
};

// Each of these leaves the model as it was. A refusal is an `fxx.export.ExportError`.

Recording record_first(ExportJob& job, const Scenario& scenario);
/// Nobody notices a replay.
Recording replay(ExportJob& job, const Scenario& scenario);
/// It makes a call as long as `prepare`, which gets the number of those before, says so.
CallSequence replay_calls(ExportJob& job, const Scenario& scenario, TrialCalls& trials,
                          c10::function_ref<bool(size_t)> prepare);

[[noreturn]] void raise_refusal(const Refusal& refusal,
                                const py::error_already_set* cause = nullptr,
                                const std::string& more = {});
/// Whether an error has nothing to do with the model, as Ctrl-C has not.
bool is_interrupt(const py::error_already_set& error);

/// Where a model asks for grad mode, for `requires_grad` or whether two arguments are one tensor,
/// it is recorded for the other answers too. This gives the recordings that the program needs, each
/// with its conditions.
std::vector<Recording> record_other_answers(ExportJob& job, Scenario scenario, Recording first);

/// Where a model branches on a size, it is recorded for the other way too. This gives the result of
/// `record_other_answers` for each way.
std::vector<Recording> record_all_ways(ExportJob& job, const Scenario& scenario, Recording first);
/// Nothing if the model's result has other containers than in `first`.
std::optional<Recording> record_alternative(ExportJob& job, const Scenario& scenario,
                                            const Recording& first);

/// A graph repeats no Python. So where a model has changed Python state, or may have read a clock
/// or drawn a random number, it is recorded over several calls in a row. A counter for a log or a
/// cache then shows in none of them, and one that reaches the graph is refused.
void audit_later_calls(ExportJob& job, const Scenario& scenario, const Recording& recording);

}  // namespace fxx
