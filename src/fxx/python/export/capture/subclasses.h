// A tensor with a `__torch_dispatch__` is recorded as the ordinary tensors inside it, and its
// operators as what its handlers do to those.
#pragma once

#include "fxx/python/model/module_tree.h"
#include "fxx/record/recorder.h"

namespace fxx {

/// Appends a tensor, or else its parts as buffers that are named as its attributes.
void append_unwrapped(const ModuleTree::Tensor& tensor, std::vector<ModuleTree::Tensor>& state);

/// The results of a call as a handler gives them. Nothing if no argument has one.
std::optional<Stack> call_subclass(Recorder& recorder, const Operator& op, c10::DispatchKeySet keys,
                                   const Stack& arguments);

}  // namespace fxx
