"""Hands C++ all that it needs of this package. src/fxx/python/convert/hooks.h has their types."""

# ruff: noqa: F401
from fxx import _C
from fxx._attributes import place as place_attribute
from fxx._authors import AUTHORS
from fxx._C import Compiled, Proxy
from fxx._names import describe_function, tensor_method_name, type_name
from fxx._symbolic_trace import Tracer
from fxx._tracing import UNWATCHED_PATHS
from fxx._tracing.errors import refusal as trace_refusal
from fxx._tracing.stored import line_of_change
from fxx.compiler._backends import on_first_call
from fxx.compiler._calls import run_python
from fxx.compiler._errors import Abort, CompileError, FailedSpeculation
from fxx.compiler._marks import ALLOWED_IN_GRAPH
from fxx.compiler._support import (
    ARITHMETIC_SYMBOLS,
    COPYREG_FUNCTIONS,
    FORMATS,
    GLOBAL_HOOKS,
    HARMLESS_CONTEXT_USERS,
    ID_USERS,
    MODE_EXITS,
    MODULE_CALL_IMPL,
    MODULE_GETATTR_CODE,
    MODULE_HOOKS,
    OPERATOR_METHODS,
    ROLES,
    STATE_HOLDERS,
    TENSOR_OPERATORS,
    TEXT_OPERATORS,
    Callback,
    call_getter,
    choose,
    code_at,
    describe_callee,
    describe_opcode,
    ended_profiler_range,
    error_filters,
    gather_if_tensors,
    gather_numbers,
    has_compound_fields,
    is_excused,
    is_profiler_range,
    iterate_over_dict,
    join,
    make_type,
    name_arguments,
    pack,
    reduce_iterator,
    restore_iterator,
    set_eval_frame,
    sum_of,
    warn_of_debugger,
    warn_of_full_cache,
)
from fxx.export._errors import ArchiveError, ExportError, InputError, add_context
from fxx.export._hidden_state import has_hidden_items, hidden_items
from fxx.export._hidden_state import restore as restore_hidden_items
from fxx.export._record import Record
from fxx.export._replays import RandomStates, do_nothing, holds_state, much_later, open_unwritten
from fxx.export._replays import role_of as role_in_replay
from fxx.export._support import (
    CONSTANT_TYPES,
    MODULE_CALL_CODE,
    MODULE_GETATTR,
    MODULE_WRAPPER_CODE,
    Expression,
    FakeContext,
    FakeTensor,
    Holder,
    ShapeEnvironment,
    build_object,
    describe_fake,
    describe_object,
    holds_model_state,
    is_plain_class,
    new_tensor_maker,
    parts_of,
    positional_names,
    register_hooks,
    retain_grad,
    round_integer,
    script_graph,
    select_numbers,
    tensor_from_parts,
    tolist,
)
from fxx.export._unflatten import GLOBAL_DETOURS, OWN_DETOURS, InterpreterModule, require_unchanged
from fxx.export.dynamic_shapes import axes_of
from fxx.graph import Graph
from fxx.immutable_collections import immutable_dict, immutable_list
from fxx.node import _side_effectful_functions
from fxx.proxy import GraphAppendingTracer

_C.register_hooks(globals())
