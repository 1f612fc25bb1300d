// Rules for torch function modes and tensor subclasses.
//
// PyTorch itself finds and calls a `__torch_function__`, and the engine follows it. A *wrapper* is
// a tensor with a `__torch_dispatch__`. That runs below autograd, so an operator on a wrapper stays
// one node, and its handler runs on each call.
#pragma once

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/rules/rules.h"

namespace fxx::compile {

/// Makes a call that PyTorch passes on to a `__torch_function__`.
py::object call_override(RuleContext& context, const Call& call);

/// For a function that PyTorch lets modes and subclasses override.
template <Rule::Handler* kOtherwise>
py::object overridable(RuleContext& context, Call& call, const Rule& rule) {
  return context.heap.phase() == Phase::Program && has_torch_function(call.pointers())
             ? call_override(context, call)
             : kOtherwise(context, call, rule);
}

/// Whether the engine may compute with it by itself, where no handler would miss that.
bool is_unobserved(py::handle value);

/// `handle_torch_function` under default devices, which leave a function of Python as it is. Null
/// if there are none, or other modes too.
py::object call_past_modes(RuleContext& context, const Call& call);

/// Whether the `with` block of a C object does no more than change who overrides functions.
bool is_override_scope(const Heap& heap, py::handle manager);

/// Whether a plain tensor can become an instance by an assignment to `__class__`.
bool is_plain_subclass(py::handle type);
/// Whether its instances are wrappers, which only its own code can put together.
bool is_wrapper_class(py::handle type);
/// Whether only a node can read an attribute, since the graph has made the wrapper that holds it.
bool is_wrapper_state(RuleContext& context, py::handle object, py::handle name);
/// Takes over an instruction that reads one, and says whether it did.
bool delegate_wrapper_attribute(RuleContext& context, Step& step);

std::span<const Rule> override_rules();

}  // namespace fxx::compile
