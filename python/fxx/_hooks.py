"""Hands C++ all that it needs of this package. src/fxx/python/convert/hooks.h has their types."""

# ruff: noqa: F401
from fxx import _C
from fxx._attributes import place as place_attribute
from fxx._authors import AUTHORS
from fxx._C import Compiled, Proxy
from fxx._names import describe_function, tensor_method_name, type_name
from fxx._provenance import describe_source, dump_annotations
from fxx._symbolic_trace import Tracer
from fxx._tracing import UNWATCHED_PATHS
from fxx._tracing.errors import refusal as trace_refusal
from fxx._tracing.state import line_of_change
from fxx.compiler import _support as compile_support
from fxx.compiler._backends import on_first_call
from fxx.compiler._cached import cache_agrees, confirm_cache, only_calculates
from fxx.compiler._calls import run_python
from fxx.compiler._errors import Abort, CompileError, FailedSpeculation
from fxx.compiler._logs import log_break, log_recompile
from fxx.compiler._marks import ALLOWED_IN_GRAPH
from fxx.compiler._subgraphs import Subgraph, hold_saves
from fxx.compiler._substitutes import draw, reads_only_arguments, substitute_for
from fxx.compiler._wrappers import has_metadata, wrapper_metadata
from fxx.export import _replays
from fxx.export import _support as export_support
from fxx.export._errors import ArchiveError, ExportError, InputError, add_context
from fxx.export._higher_order import kernel_of_higher_order
from fxx.export._record import Record
from fxx.export._subclasses import SubclassSpec
from fxx.export._unflatten import OWN_DETOURS, InterpreterModule, require_unchanged
from fxx.export.dynamic_shapes import axes_of
from fxx.graph import Graph
from fxx.immutable_collections import immutable_dict, immutable_list
from fxx.node import _side_effectful_functions
from fxx.proxy import GraphAppendingTracer

_C.register_hooks(vars(compile_support) | vars(export_support) | vars(_replays) | globals())
