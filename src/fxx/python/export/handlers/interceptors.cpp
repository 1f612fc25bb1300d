#include "fxx/python/export/handlers/interceptors.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <ranges>

#include "fxx/ir/target.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/checks.h"
#include "fxx/python/cpython/frames.h"
#include "fxx/python/export/handlers/handlers.h"

namespace fxx {
namespace {

template <handlers::Handler kHandler>
py::object with(const Intercepted& call) {
  Recorder* recorder = Recorder::listening();
  return recorder != nullptr ? kHandler(*recorder, call) : call.proceed();
}

struct Entry {
  const char* owner;       ///< As `pkgutil.resolve_name` takes it.
  std::string_view names;  ///< As `Patch::create` takes them, separated by spaces.
  Patch::Handler handler;
};

/// The dispatch keys of a fake are always those of a strided tensor.
template <c10::Layout kLayout>
py::object has_layout(Recorder& /*recorder*/, const Intercepted& call) {
  return py::bool_(as_tensor(call.self).layout() == kLayout);
}

using namespace handlers;

constexpr const char* kTensor = "torch._C:TensorBase";

constexpr auto kEntries = std::to_array<Entry>({
    // These become operators.
    {kTensor, "contiguous", with<contiguous>},
    {kTensor, "to", with<convert>},
    {kTensor, "data", with<get_data>},
    {kTensor, "data=", with<set_data>},
    {kTensor, "grad", with<get_grad>},
    {kTensor, "grad=", with<set_grad>},
    {kTensor, "requires_grad_ requires_grad=", with<set_requires_grad>},
    {kTensor, "retain_grad", with<retain_grad>},
    {kTensor, "_backward_hooks=", with<set_hooks>},
    {kTensor, "item", with<item>},
    {"torch:ops.aten.item", "_op", with<item_operator>},
    {"torch:ops.aten.item.default", "_op", with<item_operator>},
    {"torch:ops.aten._local_scalar_dense", "_op", with<local_scalar_operator>},
    {"torch:ops.aten._local_scalar_dense.default", "_op", with<local_scalar_operator>},
    {kTensor, "tolist", with<tolist>},
    {"torch:Tensor", "[] []=", with<subscript>},
    {"torch.nn:Parameter", "[] []=", with<subscript>},
    {"torch:", "tensor as_tensor asarray", with<tensor_from_data>},
    {"torch:Generator", "() clone_state", with<new_generator>},
    {"torch:Generator", "manual_seed", with<seed>},
    {"torch:Generator", "get_state", with<get_rng_state>},
    {"torch:Generator", "set_state", with<set_rng_state>},
    {"torch._C:_FunctionBase", "apply", with<apply_autograd_function>},
    {"torch.autograd:", "_engine_run_backward", with<run_backward>},
    {"torch:", "cond{}", with<branch>},
    {"torch:", "while_loop{}", with<loop>},
    {"torch._higher_order_ops.map:", "map{}", with<map>},
    {"torch._higher_order_ops.cond:CondOp", "__call__", with<branch_operator>},
    {"torch._higher_order_ops.while_loop:WhileLoopOp", "__call__", with<loop_operator>},
    {"torch._ops:HigherOrderOperator", "__call__", with<higher_order>},
    {"torch:", "_check_with", with<check_condition>},
    {"torch:", "_assert{}", with<assert_condition>},
    {"torch:no_grad", "__enter__", with<enter_grad_mode>},
    {"torch:enable_grad", "__enter__", with<enter_grad_mode>},
    {"torch:inference_mode", "__enter__", with<enter_grad_mode>},
    {"torch:set_grad_enabled", "__init__", with<enter_grad_mode>},
    {"torch:autocast", "__enter__", with<enter_autocast>},
    {"torch:no_grad", "__exit__", with<exit_mode>},
    {"torch:enable_grad", "__exit__", with<exit_mode>},
    {"torch:inference_mode", "__exit__", with<exit_mode>},
    {"torch:set_grad_enabled", "__exit__ __call__", with<exit_mode>},
    {"torch:autocast", "__exit__", with<exit_mode>},
    {"torch._C:",
     "_set_float32_matmul_precision _set_deterministic_algorithms _set_sdp_use_flash "
     "_set_sdp_use_mem_efficient _set_sdp_use_math _set_sdp_use_cudnn _set_mkldnn_enabled "
     "_set_cudnn_enabled",
     with<set_setting>},
    {"torch:", "set_flush_denormal", with<set_setting>},

    // These work, and what they reveal must then be the same on every call.
    {kTensor, "stride is_contiguous storage_offset", with<reads_layout>},
    {kTensor, "dtype", with<reads_dtype>},
    {"torch:", "is_autocast_enabled", with<reads_dtype>},
    {kTensor, "shape size numel", with<reads_sizes>},
    {"torch:", "is_grad_enabled", with<asks_grad_mode>},
    {"torch:", "is_inference_mode_enabled is_inference", with<asks_inference_mode>},
    {kTensor, "is_inference", with<asks_inference_mode>},
    {"torch:", "get_default_dtype", with<asks_default_dtype>},
    {kTensor, "requires_grad", with<asks_requires_grad>},
    {kTensor, "grad_fn is_leaf", with<asks_leaf>},
    {"torch:", "get_autocast_dtype", with<asks_autocast_dtype>},
    {"torch:", "is_anomaly_enabled get_num_threads", with<asks_setting>},
    {"torch:Tensor", "__hash__{}", with<asks_hash>},
    {"builtins:", "id", with<asks_identity>},
    {"operator:", "is_ is_not", with<asks_identity>},
    {"torch._C:",
     "_get_float32_matmul_precision _get_cublas_allow_tf32 _get_cudnn_allow_tf32 "
     "_get_deterministic_algorithms _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled "
     "_get_math_sdp_enabled _get_cudnn_sdp_enabled _get_mkldnn_enabled _get_cudnn_enabled "
     "_get_cudnn_benchmark _get_cudnn_deterministic",
     with<asks_setting>},

    // These need help to work on fake tensors.
    {kTensor, "is_sparse", with<has_layout<c10::kSparse>>},
    {kTensor, "is_mkldnn", with<has_layout<c10::kMkldnn>>},
    {kTensor, "new new_tensor", with<on_real_prototype>},
    {"torch:FloatTensor.__class__", "__instancecheck__", with<check_legacy_type>},
    {"builtins:", "min max", with<extreme>},
    {"math:", "pow", with<math_power>},
    {"torch._C:_nn", "scaled_dot_product_attention", with<decide_truths>},
    {"torch:", "compile", with<compile_function>},
    {"torch:SymFloat", "__pow__", with<float_power>},
    {"torch:SymInt", "__round__", with<round_integer>},
    {"torch:", "_pad_packed_sequence", with<pad_packed>},
    {"torch._tensor_str:", "_str", with<show>},
    {"torch._C:ScriptFunction", "__call__", with<call_script>},
    {"torch._C:ScriptMethod", "__call__", with<call_script>},
    {"torch.backends.mha:", "get_fastpath_enabled", with<disabled>},
    {"torch.library:", "get_ctx{}", fake_context},
    {"torch.nn:RNNBase", "flatten_parameters", with<disabled>},

    // These are refused.
    {kTensor, "numpy", with<numpy>},
    {kTensor, "data_ptr const_data_ptr untyped_storage apply_ map_ map2_", with<needs_data>},
    {"torch._C:", "_to_dlpack _to_dlpack_versioned", with<needs_data>},
    {"torch:Generator", "seed", with<unsupported>},
    {kTensor, "_base _is_view _version", with<asks_history>},
    {kTensor, "_post_accumulate_grad_hooks=", with<unsupported>},
    {"torch.autograd.graph:saved_tensors_hooks", "__enter__", with<enter_saved_tensors_hooks>},
    {"torch.autograd:", "backward", with<unsupported>},
});

const std::vector<Patch*>& patches() {
  static const std::vector<Patch*> all = [] {
    const py::object resolve = import_module("pkgutil").attr("resolve_name");
    std::vector<Patch*> made;
    for (const auto& [owner, names, handler] : kEntries) {
      for (const auto& name : std::views::split(names, ' ')) {
        // A name that this version of torch lacks needs no patch.
        if (Patch* patch = Patch::create(resolve(owner), {name.begin(), name.end()}, handler)) {
          made.push_back(patch);
        }
      }
    }
    return made;
  }();
  return all;
}

}  // namespace

Interceptors::Interceptors() {
  for (Patch* patch : patches()) patch->install();
}

// NOLINTNEXTLINE(bugprone-exception-escape): with a patch left in place, torch cannot go on.
Interceptors::~Interceptors() {
  for (Patch* patch : patches()) patch->remove();
}

py::object handlers::dispatch(std::string_view name, Stack arguments) {
  return to_python(call_operator(name, std::move(arguments)));
}

std::optional<c10::Scalar> PythonHost::symbolic_number(const at::Tensor& wrapped) {
  const py::handle object = python_object_of(wrapped);
  if (!object) return std::nullopt;
  const py::gil_scoped_acquire gil;
  const py::object number = py::getattr(object, "_wrapped_number", py::none());
  return is_symbolic_number(number) ? std::optional(to_ivalue(number).toScalar()) : std::nullopt;
}

c10::IValue PythonHost::unwrap_number(const c10::IValue& number) {
  const py::gil_scoped_acquire gil;
  return to_ivalue(to_python(number));
}

/// A wrong answer could not make the graph wrong, since the graph checks it.
std::optional<bool> PythonHost::asserted_truth() {
  const py::gil_scoped_acquire gil;
  Frame frame = Frame::current();
  // Symbolic numbers answer in Python.
  while (frame.raw != nullptr && frame.code.attr("co_name").cast<std::string>() == "__bool__")
    frame = frame.caller();
  if (frame.raw == nullptr) return std::nullopt;
  const Bytecode code(frame.code);
  const std::optional<Check> found = find_check(code, code.at(frame.offset));
  return found && found->join < 0 ? std::optional(found->truth) : std::nullopt;
}

}  // namespace fxx
