// All that C++ needs of fxx's Python package, under the names that it has there. `fxx/_hooks.py`
// registers it when fxx is imported.
#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx {

// clang-format off
#define FXX_HOOKS(X) \
  X(type, Compiled) X(type, Proxy) \
  X(function, place_attribute) \
  X(tuple, AUTHORS) \
  X(function, describe_function) X(function, tensor_method_name) \
  X(function, type_name) \
  X(function, describe_source) X(function, dump_annotations) \
  X(type, Tracer) \
  X(tuple, UNWATCHED_PATHS) \
  X(function, trace_refusal) \
  X(function, line_of_change) \
  X(function, on_first_call) \
  X(function, run_python) \
  X(type, Abort) X(type, CompileError) \
  X(type, FailedSpeculation) \
  X(dict, ALLOWED_IN_GRAPH) \
  X(tuple, ARITHMETIC_SYMBOLS) X(tuple, COPYREG_FUNCTIONS) \
  X(type, Callback) X(tuple, FORMATS) \
  X(tuple, GLOBAL_HOOKS) X(tuple, HARMLESS_CONTEXT_USERS) \
  X(tuple, ID_USERS) X(tuple, MODE_EXITS) \
  X(function, MODULE_CALL_IMPL) X(object, MODULE_GETATTR_CODE) \
  X(tuple, MODULE_HOOKS) X(tuple, OPERATOR_METHODS) \
  X(dict, ROLES) X(tuple, STATE_HOLDERS) \
  X(dict, TENSOR_OPERATORS) X(dict, TEXT_OPERATORS) \
  X(function, call_getter) X(function, choose) \
  X(function, code_at) X(function, describe_callee) \
  X(function, hidden_optimizer_code) \
  X(function, describe_opcode) X(function, ended_profiler_range) \
  X(function, error_filters) X(function, gather_if_tensors) \
  X(function, gather_numbers) X(function, has_compound_fields) \
  X(function, is_excused) X(function, is_profiler_range) \
  X(function, iterate_over_dict) X(function, join) \
  X(function, make_type) X(function, name_arguments) \
  X(function, pack) X(function, reduce_iterator) \
  X(function, restore_iterator) X(function, set_eval_frame) \
  X(function, sum_of) X(function, warn_of_debugger) \
  X(function, warn_of_full_cache) \
  X(function, log_break) X(function, log_recompile) \
  X(function, only_calculates) X(function, cache_agrees) X(function, confirm_cache) \
  X(function, reads_only_arguments) \
  X(function, wrapper_metadata) X(function, has_metadata) \
  X(function, draw) X(function, substitute_for) \
  X(type, Subgraph) X(function, hold_saves) X(function, modes_allow_graphs) \
  X(type, ArchiveError) X(type, ExportError) \
  X(type, InputError) X(function, add_context) \
  X(function, has_hidden_items) X(function, hidden_items) \
  X(function, restore_hidden_items) \
  X(type, Record) X(type, SubclassSpec) \
  X(type, RandomStates) X(function, do_nothing) \
  X(function, holds_state) X(function, much_later) \
  X(function, position_of) \
  X(function, open_unwritten) X(function, role_in_replay) \
  X(function, keys_to_try) X(function, results_to_try) X(function, have_varied) \
  X(tuple, CONSTANT_TYPES) X(type, Expression) \
  X(type, FakeContext) X(type, FakeTensor) \
  X(type, Holder) X(object, MODULE_CALL_CODE) \
  X(function, MODULE_GETATTR) X(object, MODULE_WRAPPER_CODE) \
  X(type, ShapeEnvironment) X(function, build_object) \
  X(function, describe_fake) X(function, describe_object) \
  X(function, holds_model_state) X(function, is_plain_class) \
  X(function, new_tensor_maker) X(function, parts_of) \
  X(function, positional_names) X(function, register_hooks) \
  X(function, retain_grad) X(function, round_integer) \
  X(function, script_graph) X(function, select_numbers) \
  X(function, tensor_from_parts) X(function, tolist) \
  X(function, kernel_of_higher_order) \
  X(type, InterpreterModule) \
  X(tuple, OWN_DETOURS) X(function, require_unchanged) \
  X(function, axes_of) \
  X(type, Graph) \
  X(function, immutable_dict) X(function, immutable_list) \
  X(object, _side_effectful_functions) \
  X(type, GraphAppendingTracer)
// clang-format on

struct Hooks {
#define FXX_MEMBER(kind, name) py::kind name;
  FXX_HOOKS(FXX_MEMBER)
#undef FXX_MEMBER
};

const Hooks& hooks();
/// Raises if a hook is missing or has another type.
void register_hooks(const py::dict& by_name);

}  // namespace fxx
