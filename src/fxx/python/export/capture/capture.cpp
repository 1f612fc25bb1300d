#include "fxx/python/export/capture/capture.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "fxx/interpreter/conditions.h"
#include "fxx/passes/alternatives.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/export/capture/recording.h"

namespace fxx {
namespace {

/// One program, whose own graph is the one for the example.
Capture assemble(std::vector<Recording> recordings) {
  const auto suited = std::ranges::find_if(recordings, [](const Recording& recording) {
    return !find_unmet_condition(recording.program.flat,
                                 Stack(recording.arguments.begin(), recording.arguments.end()));
  });
  if (suited != recordings.end()) std::iter_swap(recordings.begin(), suited);

  std::vector<Retraced> variants;
  for (Recording& recording : recordings) {
    Retraced& variant = variants.emplace_back(Retraced{std::move(recording.program.flat)});
    for (size_t i = 0; i < recording.state.size(); ++i) {
      if (variant.program.inputs[i].kind == InputKind::Constant)
        variant.constants.push_back(as_tensor(recording.state[i]));
    }
  }
  Retraced united = unite(std::move(variants));
  Recording& main = recordings.front();
  Capture capture{.program = std::move(main.program),
                  .dropped_effects = std::move(main.dropped_effects),
                  .draft_failures = std::move(main.draft_failures)};
  capture.program.set_flat(std::move(united.program));
  const size_t first_constant = capture.program.state.size() - united.constants.size();
  for (size_t i = 0; i < capture.program.state.size(); ++i) {
    const py::dict& member_dict =
        capture.program.flat.inputs[i].persistent ? capture.state_dict : capture.constants;
    member_dict[capture.program.state[i].path] =
        i < first_constant ? main.state[i] : to_python(united.constants[i - first_constant]);
  }
  return capture;
}

}  // namespace

Capture capture(py::handle model, const py::tuple& args, const py::dict& kwargs,
                const CaptureOptions& options) {
  const CollectorPause pause;
  ExportJob job{model, args, kwargs, options};
  const Scenario scenario{c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled()};
  Recording recording = record_first(job, scenario);
  if (recording.needs_replay) {
    job.outer_state.rewind();
    recording = replay(job, scenario);
  }
  audit_later_calls(job, scenario, recording);
  return assemble(record_all_ways(job, scenario, std::move(recording)));
}

}  // namespace fxx
