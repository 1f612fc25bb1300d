#include "fxx/compile/torch_state.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "fxx/record/listener.h"
#include "fxx/shape/inference.h"

namespace fxx::compile {

TorchState::TorchState()
    : inference_(c10::InferenceMode::is_enabled()),
      autocast_cache_(at::autocast::is_autocast_cache_enabled()),
      default_dtype_(c10::get_default_dtype_as_scalartype()),
      excluded_(c10::impl::tls_local_dispatch_key_set().excluded_ | c10::autocast_dispatch_keyset),
      kernels_{at::globalContext().userEnabledMkldnn(), at::globalContext().userEnabledCuDNN(),
               at::globalContext().userEnabledFlashSDP(),
               at::globalContext().userEnabledMemEfficientSDP()} {}

std::string_view TorchState::observer() {
  using Function = at::impl::PythonTorchFunctionTLS;
  if (Function::stack_len() > 0) return "a torch function mode or a default device";
  if (Function::get_disabled_state() != at::impl::ENABLED) return "a __torch_function__";
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0) return "a torch dispatch mode";
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (keys.excluded_.has(kRecordKey)) return "another capture";
  const bool is_plain = (keys.included_.remove(kRecordKey) - c10::default_included_set).empty();
  return is_plain ? "" : "a torch.func transform or a tracer";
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
  if (default_dtype_ != other.default_dtype_) return "the default dtype";
  if (excluded_ != other.excluded_) return "the set of dispatch keys";
  return kernels_ != other.kernels_ ? "the choice of kernels in torch.backends" : "";
}

}  // namespace fxx::compile
