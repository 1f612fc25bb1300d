// Facts about PyTorch and the standard library that the engine needs in several places.
#pragma once

#include <string_view>

#include "fxx/ir/refusal.h"
#include "fxx/python/compile/heap/kinds.h"
#include "fxx/python/convert/source_locator.h"

namespace fxx {
class RealRecorder;
}

namespace fxx::compile {

std::string_view text_of(py::handle string);

/// Python functions that the engine does not simply watch. `_support.py` says which has which.
enum class Role : uint8_t {
  None,
  ModuleCall,
  IsCompiling,
  Opaque,
  TensorHook,
  HookRemoval,
  Log,
  Query,
  ShowsTensor,
  CopyTensor,
  Lazy,
  Check,
  Eager,
  Backward,
  HidesFromDynamo,
  NumPy,
  Substituted,
  Checkpoint,
  NewSubgraph,
  UsesDynamo,
  CallsModes,
  Draw,
  Initializes,
  GraphBreak,
  ConstantResult,
};
Role role_of(py::handle function);
bool is_allowed_in_graph(py::handle callable);
bool is_disabled(py::handle function);
void refuse_if_disabled(py::handle function);

/// Whether the program is not to blame, and may fit one graph on the next call.
inline bool passes(Reason reason) {
  return reason == Reason::Contended || reason == Reason::Initializing;
}

/// Lets PyTorch fill in an attribute that it makes on first use, where no one watches.
void warm_up(py::handle object, Kind kind, py::handle name, RealRecorder& recorder);

/// Its `grad`, or None.
py::object gradient_of(py::handle tensor);

/// Whether it is a `torch.Size`.
inline bool is_shape(py::handle object) { return has_type(object, "torch.Size"); }
/// Whether it is the handle of a `record_function`. Cached calls mark no ranges, so any will do.
bool is_profiler_range(py::handle object);
bool is_cached_function(py::handle object);
/// Raises a `CompileError`.
[[noreturn]] void raise_refusal(const std::string& text, py::handle traceback = {});
/// A stand-in for `function` that calls `watched`, and is stored and made again as `function`.
py::object make_callback(py::handle watched, py::handle function);
/// Null for anything else.
py::object function_behind_callback(py::handle object);
/// Such as `list[int]` or `int | None`.
bool is_type_expression(py::handle object);
/// The dict behind a proxy or a view, or null.
py::handle viewed_dict(py::handle object);
bool is_default_dict(py::handle dict);
/// Whether it is a built-in class whose call without arguments has no effect.
bool is_plain_factory(py::handle factory);
/// Whether the getters of an opaque class give only what its instance was made from.
bool has_plain_getters(const PyTypeObject* type);
/// Whether it is a tensor, or nested lists and tuples hold one.
bool holds_tensor(py::handle object);

/// Whether it can be made again, if it is still in use when a segment ends.
bool is_known_iterator(py::handle object);
/// The function and the arguments that make another iterator with the same source and position.
/// They are tuples, constants and what the iterator itself holds.
std::pair<py::object, py::tuple> recipe_of_iterator(py::handle iterator);

}  // namespace fxx::compile
