#include "fxx/python/compile/guards/torch_state.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/record/listener.h"
#include "fxx/shape/infer.h"

namespace fxx::compile {
namespace {

using DispatchModes = c10::impl::TorchDispatchModeTLS;

bool are_saves_hooked() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

}  // namespace

TorchState::TorchState()
    : inference_(c10::InferenceMode::is_enabled()),
      autocast_cache_(at::autocast::is_autocast_cache_enabled()),
      has_tangents_(has_dual_level()),
      has_saving_hooks_(are_saves_hooked()),
      default_dtype_(c10::get_default_dtype_as_scalartype()),
      excluded_(c10::impl::tls_local_dispatch_key_set().excluded_ | c10::autocast_dispatch_keyset),
      function_modes_(TorchFunctionTLS::stack_len()),
      disabled_functions_(TorchFunctionTLS::get_disabled_state()) {
  const at::Context& context = at::globalContext();
  kernels_ = {context.userEnabledMkldnn(),         context.userEnabledCuDNN(),
              context.userEnabledFlashSDP(),       context.userEnabledMemEfficientSDP(),
              context.userEnabledMathSDP(),        context.userEnabledCuDNNSDP(),
              context.userEnabledOverrideableSDP()};
  for (int64_t i = 0; i < DispatchModes::stack_len(); ++i) {
    const auto mode = DispatchModes::get_stack_at(i);
    dispatch_modes_ = c10::get_hash(dispatch_modes_, Py_TYPE(mode->ptr(&mode->pyinterpreter())));
  }
}

std::string_view TorchState::observer() {
  c10::DispatchKeySet usual = c10::default_included_set.add(kRecordKey);
  if (DispatchModes::stack_len() > 0) {
    // Selective checkpointing counts on the very same calls when it computes again.
    if (are_saves_hooked() || !hooks().modes_allow_graphs().cast<bool>())
      return "a torch dispatch mode";
    usual = usual | c10::python_ks;
  }
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (keys.excluded_.has(kRecordKey)) return "another capture";
  const bool is_plain = (keys.included_ - usual).empty();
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
  if (has_saving_hooks_ != other.has_saving_hooks_) return "the hooks for saved tensors";
  if (dispatch_modes_ != other.dispatch_modes_) return "the stack of torch dispatch modes";
  if (default_dtype_ != other.default_dtype_) return "the default dtype";
  if (modes && function_modes_ != other.function_modes_)
    return "the default device or the stack of torch function modes";
  if (modes && disabled_functions_ != other.disabled_functions_)
    return "whether __torch_function__ is enabled";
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
