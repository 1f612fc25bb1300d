// Handlers for what a model may ask about its call, and for the settings that it may change.
#include <c10/core/GradMode.h>

#include "fxx/ir/refusal.h"
#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/capture/module_calls.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::handlers {
namespace {

using Kind = Condition::Kind;

struct Accessors {
  std::string_view setting;
  Words functions;  ///< In `torch._C`.
};

constexpr auto kAccessors = std::to_array<Accessors>({
    {"float32_matmul_precision",
     Words("_get_float32_matmul_precision _set_float32_matmul_precision _get_cublas_allow_tf32")},
    {"cudnn_allow_tf32", Words("_get_cudnn_allow_tf32")},
    {"flush_denormal", Words("set_flush_denormal")},
    {"deterministic_algorithms",
     Words("_get_deterministic_algorithms _set_deterministic_algorithms")},
    {"flash_sdp", Words("_get_flash_sdp_enabled _set_sdp_use_flash")},
    {"mem_efficient_sdp", Words("_get_mem_efficient_sdp_enabled _set_sdp_use_mem_efficient")},
    {"math_sdp", Words("_get_math_sdp_enabled _set_sdp_use_math")},
    {"cudnn_sdp", Words("_get_cudnn_sdp_enabled _set_sdp_use_cudnn")},
    {"mkldnn", Words("_get_mkldnn_enabled _set_mkldnn_enabled")},
    {"cudnn", Words("_get_cudnn_enabled _set_cudnn_enabled")},
    {"anomaly_detection", Words("is_anomaly_enabled")},
    {"num_threads", Words("get_num_threads")},
    {"cudnn_benchmark", Words("_get_cudnn_benchmark")},
    {"cudnn_deterministic", Words("_get_cudnn_deterministic")},
});

const Setting& setting_of(const Intercepted& call) {
  return Setting::named(std::ranges::find_if(kAccessors, [&](const Accessors& row) {
                          return row.functions.contains(call.patch.name());
                        })->setting);
}

/// PyTorch's own code asks in order to choose among ways to the same result.
py::object ask(Recorder& recorder, const Intercepted& call, Kind kind, py::handle tensor = {}) {
  if (is_called_by_user() && (!tensor || is_plain(as_tensor(tensor))))
    recorder.host().note_condition({kind}, tensor ? Stack{as_tensor(tensor)} : Stack());
  return call.proceed();
}

}  // namespace

py::object asks_grad_mode(Recorder& recorder, const Intercepted& call) {
  return ask(recorder, call, Kind::GradMode);
}

py::object asks_inference_mode(Recorder& recorder, const Intercepted& call) {
  return ask(recorder, call, Kind::InferenceMode);
}

py::object asks_default_dtype(Recorder& recorder, const Intercepted& call) {
  return ask(recorder, call, Kind::DefaultDtype);
}

py::object asks_requires_grad(Recorder& recorder, const Intercepted& call) {
  return ask(recorder, call, Kind::RequiresGrad, call.self);
}

py::object asks_leaf(Recorder& recorder, const Intercepted& call) {
  const py::handle self = ModuleCalls::original_of(call.self);
  return ask(recorder, {call.patch, self, call.args, call.kwargs}, Kind::IsLeaf, self);
}

py::object asks_autocast_dtype(Recorder& recorder, const Intercepted& call) {
  recorder.sensitivity().autocast |= is_called_by_user();
  return call.proceed();
}

/// The patch has a frame of its own.
py::object asks_hash(Recorder& recorder, const Intercepted& call) {
  if (!is_called_by_user(/*depth=*/1)) return call.proceed();
  const py::handle tensor = ModuleCalls::original_of(call.args[0]);
  recorder.host().note_condition({Kind::SameTensor}, {as_tensor(tensor)});
  ModuleCalls::note_key(call.args[0]);
  return call.proceed();
}

py::object asks_identity(Recorder& recorder, const Intercepted& call) {
  if (!std::ranges::all_of(items_of(call.args), is_tensor) || !is_called_by_user())
    return call.proceed();
  py::list originals;
  Stack tensors;
  for (const py::handle tensor : call.args) {
    const py::handle original = ModuleCalls::original_of(tensor);
    originals.append(original);
    tensors.emplace_back(as_tensor(original));
  }
  recorder.host().note_condition({Kind::SameTensor}, tensors);
  return call.proceed(call.self, originals);
}

/// How a tensor came about, and how often it was written to, are no part of a program's inputs.
py::object asks_history(Recorder& /*recorder*/, const Intercepted& call) {
  if (is_called_by_user()) refuse(Reason::UnsupportedCall, "'" + call.patch.name() + "'");
  return call.proceed();
}

/// The user reaches the private ones through one of PyTorch's functions.
py::object asks_setting(Recorder& recorder, const Intercepted& call) {
  if (is_called_by_user(/*depth=*/call.patch.name().starts_with('_') ? 1 : 0))
    recorder.host().note_condition({Kind::Setting, 0, {std::string(setting_of(call).name)}}, {});
  return call.proceed();
}

py::object set_setting(Recorder& recorder, const Intercepted& call) {
  py::object result = call.proceed();
  recorder.settings().note(setting_of(call));
  return result;
}

/// PyTorch's own hooks, as for checkpoints and offloading, give back what they were given.
py::object enter_saved_tensors_hooks(Recorder& recorder, const Intercepted& call) {
  const py::object pack = py::getattr(call.args[0].attr("pack_hook"), "__code__", py::none());
  if (pack.is_none() || CodeFacts::of(pack).is_users()) {
    if (c10::GradMode::is_enabled()) refuse(Reason::SavedTensorHooks);
    recorder.host().note_condition({Kind::GradMode}, {});
  }
  return call.proceed();
}

py::object reads_sizes(Recorder& recorder, const Intercepted& call) {
  if (const Node* node = recorder.node_of(as_tensor(call.self)))
    recorder.host().note_measure(*node);
  return call.proceed();
}

py::object round_integer(Recorder& /*recorder*/, const Intercepted& call) {
  return call_python(hooks().round_integer, call.args, call.kwargs);
}

}  // namespace fxx::handlers
