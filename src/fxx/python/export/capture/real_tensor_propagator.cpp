#include "fxx/python/export/capture/real_tensor_propagator.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/python/convert/values.h"

namespace fxx {

void RealTensorPropagator::add_input(const Node& placeholder, c10::IValue example) {
  if (example.isTensor()) uncopied_.push_back(&placeholder);
  values_[placeholder] = std::move(example);
}

c10::IValue RealTensorPropagator::value_of(const Node& node) {
  const py::gil_scoped_acquire gil;
  recorder_.suspend();
  const auto resume = c10::make_scope_exit([this, outer = ModeStates()] {
    modes_ = {};
    outer.restore();
    recorder_.resume();
  });
  for (const Node* input : std::exchange(uncopied_, {})) {
    const c10::AutoGradMode grad_mode(true);
    const at::Tensor real = values_[*input].toTensor();
    const at::Tensor copy = real.detach().clone().set_requires_grad(real.requires_grad());
    values_[*input] = real.is_leaf() ? copy : copy.clone();
  }
  modes_.restore();
  run_without_gil([&] {
    const Node* root = recorder_.graph().root();
    for (const Node* next = (last_ != nullptr ? last_ : root)->next(); next != root;
         next = next->next()) {
      if (next->opcode() == Opcode::Placeholder) continue;
      values_.run(*next);
      last_ = next;
    }
  });
  return values_[node];
}

}  // namespace fxx
