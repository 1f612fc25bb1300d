#include "fxx/python/export/capture/recording.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/python/convert/annotations.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/export/capture/session.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

/// The first refusal stands, even if the model has caught it.
void raising_refusals(ExportJob& job, c10::function_ref<void()> work) {
  const RefusalLog log([&] { return job.origin(); });
  const auto with_fixes = [&](const Refusal& refusal) {
    const bool applies =
        !job.suggested_fixes.empty() && (refusal.reason() == Reason::FixedDimension ||
                                         refusal.reason() == Reason::NarrowedDimension);
    return applies ? "\nSuggested fixes:" + job.suggested_fixes : "";
  };
  const auto fail = [&](const Refusal& refusal, const py::error_already_set* cause = nullptr) {
    raise_refusal(refusal, cause, with_fixes(refusal));
  };
  try {
    work();
  } catch (const Refusal& refusal) {
    fail(log.first().value_or(refusal));
  } catch (const InputError&) {
    throw;
  } catch (...) {
    const py::error_already_set error = as_python_error(std::current_exception());
    if (!error.matches(PyExc_Exception)) throw error;  // An interrupt outranks any refusal.
    if (log.first()) fail(*log.first(), &error);
    if (touched_fake_memory(error))
      raise_refusal(Refusal(Reason::StrayTensor, {}, {job.locator.site_of(frames_of(error))}),
                    &error);
    throw error;
  }
  if (log.first()) fail(*log.first());
}

Recording in_session(ExportJob& job, const Scenario& scenario, Watcher::Run run, TrialCalls* trials,
                     c10::function_ref<void(ExportSession&)> work) {
  Recording recording;
  try {
    const auto restore_modes = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
    std::optional<c10::InferenceMode> inference;
    if (scenario.inference_mode != c10::InferenceMode::is_enabled())
      inference.emplace(scenario.inference_mode);
    c10::GradMode::set_enabled(scenario.grad_mode);
    raising_refusals(job, [&] {
      ExportSession session(job, scenario, run, trials, recording);
      work(session);
    });
  } catch (...) {
    job.outer_state.settle();
    throw;
  }
  const std::optional<std::string> outer_change = job.outer_state.settle();
  if (!recording.change) recording.change = outer_change;
  recording.longest_sequence =
      std::max(recording.longest_sequence, job.outer_state.longest_sequence());
  return recording;
}

}  // namespace

Origin ExportJob::origin() {
  const py::gil_scoped_acquire gil;
  if (pinned_origin) return *pinned_origin;
  annotations = current_annotations(annotations);
  return {locator.now(), ModuleCalls::current(), annotations};
}

Recording record_first(ExportJob& job, const Scenario& scenario) {
  const Watcher::Run run =
      job.options.caller.is_none() ? Watcher::Run::First : Watcher::Run::Audited;
  return in_session(job, scenario, run, nullptr, [](ExportSession& session) { session.record(); });
}

Recording replay(ExportJob& job, const Scenario& scenario) {
  return in_session(job, scenario, Watcher::Run::Replay, nullptr,
                    [](ExportSession& session) { session.record(); });
}

std::optional<Recording> record_alternative(ExportJob& job, const Scenario& scenario,
                                            const Recording& first) {
  Recording recording = replay(job, scenario);
  audit_later_calls(job, scenario, recording);
  const bool is_alike = recording.program.signature.output.describe().equal(
      first.program.signature.output.describe());
  return is_alike ? std::optional(std::move(recording)) : std::nullopt;
}

CallSequence replay_calls(ExportJob& job, const Scenario& scenario, TrialCalls& trials,
                          c10::function_ref<bool(size_t)> prepare) {
  CallSequence sequence;
  job.outer_state.rewind();
  sequence.recording =
      in_session(job, scenario, Watcher::Run::Replay, &trials, [&](ExportSession& session) {
        try {
          while (prepare(sequence.calls.size())) {
            trials.is_first_call = sequence.calls.empty();
            CallSequence::RecordedCall call;
            raising_refusals(job, [&] { call = session.record_next(); });
            sequence.calls.push_back(std::move(call));
          }
        } catch (const py::error_already_set& error) {
          if (is_interrupt(error)) throw;
          sequence.failure = error;
        }
      });
  return sequence;
}

bool is_interrupt(const py::error_already_set& error) {
  return !error.matches(PyExc_Exception) && !error.matches(PyExc_SystemExit);
}

void raise_refusal(const Refusal& refusal, const py::error_already_set* cause,
                   const std::string& more) {
  const py::object error = hooks().ExportError(refusal.what() + more);
  error.attr("_is_branch_on_data") = refusal.reason() == Reason::BranchOnData;
  // A refusal passes the model as a RuntimeError. That is no cause, but its traceback is the
  // user's.
  if (cause != nullptr && cause->trace())
    check(PyException_SetTraceback(error.ptr(), cause->trace().ptr()));
  if (cause != nullptr &&
      (!cause->matches(PyExc_RuntimeError) || !cause->value().attr("__context__").is_none())) {
    PyException_SetCause(error.ptr(), cause->value().inc_ref().ptr());
  }
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

}  // namespace fxx
