#include "fxx/record/listener.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

#include "fxx/shape/infer.h"

namespace fxx {
namespace {

thread_local Listener* active = nullptr;

}  // namespace

Listener* Listener::current() { return active; }

Listener::~Listener() {
  if (is_listening()) stop_listening();
}

void Listener::listen() {
  static std::once_flag once;
  std::call_once(once, claim_dispatch_key);
  // A guard would put back all keys at its end, also those that the program has set meanwhile.
  had_key_ = c10::impl::tls_is_dispatch_key_included(kRecordKey);
  c10::impl::tls_set_dispatch_key_included(kRecordKey, true);
  is_listening_ = true;
  outer_ = std::exchange(active, this);
}

void Listener::stop_listening() {
  c10::impl::tls_set_dispatch_key_included(kRecordKey, had_key_);
  is_listening_ = false;
  active = outer_;
}

void Listener::claim_dispatch_key() {
  try {
    static auto* library =
        new torch::Library(torch::Library::IMPL, "_", kRecordKey, __FILE__, __LINE__);
    register_shape_rules();
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "fxx records through the dispatch keys ", kRecordKey, " and ", kShapeKey,
                ", but another library in this process, such as torchdistx, has claimed one. Use "
                "the two in separate processes. ",
                error.what_without_backtrace());
  }
}

void Listener::fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  if (Inference::current() != nullptr) return infer_nested(handle, keys, *stack);
  // libtorch's own threads inherit the dispatch keys but not the listener.
  if (active == nullptr) return handle.redispatchBoxed(keys.remove(kRecordKey), stack);
  active->on_call(handle, keys, *stack);
}

}  // namespace fxx
