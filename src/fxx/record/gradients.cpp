#include "fxx/record/gradients.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "fxx/shape/infer.h"
#include "fxx/shape/rule.h"

namespace fxx {
namespace {

std::vector<at::Tensor> autograd_grad(at::TensorList outputs, at::TensorList grad_outputs,
                                      at::TensorList inputs, const c10::List<bool>& used,
                                      bool retain_graph, bool create_graph) {
  TORCH_CHECK(used.size() == inputs.size(), "autograd_grad needs a flag for each input");
  std::vector<at::Tensor> gradients =
      torch::autograd::grad(outputs.vec(), inputs.vec(), grad_outputs.vec(), retain_graph,
                            create_graph, /*allow_unused=*/true);
  for (size_t i = 0; i < gradients.size(); ++i) {
    TORCH_CHECK(gradients[i].defined() == used[i], "input ", i, " of torch.autograd.grad has ",
                used[i] ? "no" : "a", " gradient, and the graph was recorded for the opposite");
  }
  std::erase_if(gradients, [](const at::Tensor& gradient) { return !gradient.defined(); });
  return gradients;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def(
      "autograd_grad(Tensor[] outputs, Tensor[] grad_outputs, Tensor[] inputs, bool[] used, "
      "bool retain_graph, bool create_graph) -> Tensor[]",
      autograd_grad);
  library.def("lost_custom_backward(Tensor result, Tensor[] inputs) -> Tensor");
  library.impl(
      "lost_custom_backward",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                      [](const at::Tensor& result, at::TensorList) { return result.clone(); }));
  library.impl("lost_custom_backward",
               torch::dispatch(c10::DispatchKey::Autograd,
                               torch::autograd::autogradNotImplementedFallback()));
}

Stack fake_gradients(const Stack& arguments) {
  const BoundCall call(Operator::named("fxx::autograd_grad").schema(), arguments);
  const std::vector<at::Tensor> inputs = call["inputs"].toTensorVector();
  const c10::List<bool> used = call["used"].toBoolList();
  c10::List<at::Tensor> gradients;
  for (size_t i = 0; i < inputs.size(); ++i) {
    TORCH_CHECK(inputs[i].requires_grad(),
                "One of the differentiated Tensors does not require grad");
    if (!used.get(i)) continue;
    const at::Tensor gradient = fresh(inputs[i], inputs[i].sym_sizes());
    const c10::AutoGradMode grad_mode(true);
    if (call.flag("create_graph")) make_differentiable(gradient);
    gradients.push_back(gradient);
  }
  return {gradients};
}

}  // namespace fxx
