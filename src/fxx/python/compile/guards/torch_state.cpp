#include "fxx/python/compile/guards/torch_state.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "fxx/python/cpython/python.h"
#include "fxx/record/listener.h"
#include "fxx/shape/infer.h"

namespace fxx::compile {
namespace {

/// Those that the torch function modes set. Nothing if any mode is of another kind.
std::optional<std::string> default_devices() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  std::string names;
  for (int64_t i = 0; i < Modes::stack_len(); ++i) {
    static const py::handle device_context = import_forever("torch.utils._device", "DeviceContext");
    const c10::SafePyObject& held = *Modes::get_stack_at(i);
    const py::handle mode = held.ptr(&held.pyinterpreter());
    if (!py::type::handle_of(mode).is(device_context)) return std::nullopt;
    names += py::repr(mode.attr("device"));
  }
  return names;
}

}  // namespace

TorchState::TorchState()
    : inference_(c10::InferenceMode::is_enabled()),
      autocast_cache_(at::autocast::is_autocast_cache_enabled()),
      has_tangents_(has_dual_level()),
      default_dtype_(c10::get_default_dtype_as_scalartype()),
      excluded_(c10::impl::tls_local_dispatch_key_set().excluded_ | c10::autocast_dispatch_keyset),
      default_devices_(default_devices().value_or("")) {
  const at::Context& context = at::globalContext();
  kernels_ = {context.userEnabledMkldnn(),         context.userEnabledCuDNN(),
              context.userEnabledFlashSDP(),       context.userEnabledMemEfficientSDP(),
              context.userEnabledMathSDP(),        context.userEnabledCuDNNSDP(),
              context.userEnabledOverrideableSDP()};
}

std::string_view TorchState::observer() {
  using Function = at::impl::PythonTorchFunctionTLS;
  if (!default_devices()) return "a torch function mode";
  if (Function::get_disabled_state() != at::impl::ENABLED) return "a __torch_function__";
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0) return "a torch dispatch mode";
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (keys.excluded_.has(kRecordKey)) return "another capture";
  const bool is_plain = (keys.included_.remove(kRecordKey) - c10::default_included_set).empty();
  return is_plain ? "" : "a torch.func transform or a tracer";
}

bool TorchState::has_dual_level() {
  return c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

void TorchState::drop_stray_key() {
  if (Listener::current() == nullptr) c10::impl::tls_set_dispatch_key_included(kRecordKey, false);
}

void TorchState::nest_autocast(int levels) {
  for (; levels > 0; --levels) at::autocast::increment_nesting();
  for (; levels < 0; ++levels) {
    if (at::autocast::decrement_nesting() == 0) clear_autocast_cache();
  }
}

void TorchState::restore_modes() const {
  modes_.restore();
  at::autocast::set_autocast_cache_enabled(autocast_cache_);
}

std::string_view TorchState::difference(const TorchState& other, bool modes) const {
  if (inference_ != other.inference_) return "inference mode";
  if (modes && modes_ != other.modes_) return "grad mode or autocast";
  if (modes && autocast_cache_ != other.autocast_cache_) return "the cache of autocast";
  if (has_tangents_ != other.has_tangents_) return "forward-mode AD";
  if (default_dtype_ != other.default_dtype_) return "the default dtype";
  if (default_devices_ != other.default_devices_) return "the default device";
  if (excluded_ != other.excluded_) return "the set of dispatch keys";
  return kernels_ != other.kernels_ ? "the choice of kernels in torch.backends" : "";
}

BackendSettings::BackendSettings() : threads_(at::get_num_threads()) {
  using enum at::Float32Backend;
  using enum at::Float32Op;
  const at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Backend backend, at::Float32Op op) {
    return static_cast<int>(context.float32Precision(backend, op));
  };
  determinism_ = {context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
                  context.deterministicFillUninitializedMemory(), context.deterministicCuDNN(),
                  context.deterministicMkldnn()};
  precision_ = {precision(CUDA, MATMUL),
                precision(CUDA, CONV),
                precision(CUDA, RNN),
                precision(MKLDNN, MATMUL),
                precision(MKLDNN, CONV),
                precision(MKLDNN, RNN),
                static_cast<int>(context.allowFP16ReductionCuBLAS()),
                static_cast<int>(context.allowBF16ReductionCuBLAS()),
                static_cast<int>(context.allowFP16BF16ReductionMathSDP())};
  uses_nnpack_ = context.userEnabledNNPACK();
}

std::string_view BackendSettings::difference(const BackendSettings& other) const {
  if (threads_ != other.threads_) return "the number of threads";
  if (determinism_ != other.determinism_) return "the use of deterministic algorithms";
  if (precision_ != other.precision_) return "the precision of matrix products";
  return uses_nnpack_ != other.uses_nnpack_ ? "the choice of kernels in torch.backends" : "";
}

}  // namespace fxx::compile
