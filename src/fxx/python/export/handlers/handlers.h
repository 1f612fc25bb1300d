// What happens in place of each intercepted call. interceptors.cpp says which gets which.
#pragma once

#include "fxx/python/cpython/patch.h"
#include "fxx/record/recorder.h"

namespace fxx::handlers {

using Handler = py::object(Recorder&, const Intercepted&);

// tensor_handlers.cpp
Handler contiguous;
Handler convert;
Handler get_data;
Handler set_data;
Handler get_grad;
Handler set_grad;
Handler set_requires_grad;
Handler retain_grad;
Handler set_hooks;
Handler item;
Handler item_operator;
Handler local_scalar_operator;
Handler tolist;
Handler numpy;
Handler needs_data;
Handler subscript;
Handler tensor_from_data;
Handler on_real_prototype;
Handler check_legacy_type;
Handler reads_layout;
Handler reads_dtype;
Handler pad_packed;
Handler show;

// mode_handlers.cpp
Handler enter_grad_mode;
Handler enter_autocast;
Handler exit_mode;
Handler new_generator;
Handler seed;
Handler get_rng_state;
Handler set_rng_state;

// autograd_handlers.cpp
Handler apply_autograd_function;
Handler run_backward;

// number_handlers.cpp
Handler check_condition;
Handler assert_condition;
Handler float_power;
Handler extreme;
Handler math_power;
Handler decide_truths;

// program_handlers.cpp
Handler call_script;
Handler compile_function;
Handler disabled;
Handler unsupported;

/// It serves inside an operator, where no recorder listens.
py::object fake_context(const Intercepted& call);

// question_handlers.cpp
Handler asks_grad_mode;
Handler asks_inference_mode;
Handler asks_default_dtype;
Handler asks_requires_grad;
Handler asks_leaf;
Handler asks_autocast_dtype;
Handler asks_hash;
Handler asks_identity;
Handler asks_history;
Handler asks_setting;
Handler set_setting;
Handler enter_saved_tensors_hooks;
Handler reads_sizes;
Handler round_integer;

// control_flow_handlers.cpp
Handler branch;
Handler branch_operator;
Handler loop;
Handler loop_operator;
Handler map;
Handler higher_order;

/// Whether a transform of `torch.func` is running.
bool is_in_transform();
/// Calls an operator through the dispatcher, where the recorder will see it.
py::object dispatch(std::string_view name, Stack arguments);

}  // namespace fxx::handlers
