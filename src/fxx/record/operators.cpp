#include "fxx/record/operators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "fxx/shape/infer.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/strides.h"

namespace fxx {
namespace {

template <class F>
auto with_lock(std::optional<at::Generator> generator, const F& f) {
  if (!generator) generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator->mutex());
  return f(*generator);
}

void manual_seed(std::optional<at::Generator> generator, int64_t seed) {
  with_lock(std::move(generator),
            [&](at::Generator& g) { g.set_current_seed(static_cast<uint64_t>(seed)); });
}

at::Tensor get_rng_state(std::optional<at::Generator> generator) {
  return with_lock(std::move(generator), [](at::Generator& g) { return g.get_state(); });
}

void set_rng_state(std::optional<at::Generator> generator, const at::Tensor& state) {
  with_lock(std::move(generator), [&](at::Generator& g) { g.set_state(state); });
}

/// The program looked at this tensor's layout, and the graph holds what it made of it.
void check_layout(const at::Tensor& self, c10::SymIntArrayRef strides,
                  const std::optional<c10::SymInt>& offset) {
  TORCH_CHECK(strides_agree(self.sym_sizes(), self.sym_strides(), strides),
              "the model looked at the layout of this tensor, which had the strides ", strides,
              " when it was exported and now has ", self.sym_strides());
  TORCH_CHECK(!offset || *offset == self.sym_storage_offset(),
              "the model looked at the storage offset of this tensor, which was ",
              offset.value_or(0), " when it was exported and is now ", self.sym_storage_offset());
}

/// The program may have branched on whether there was a gradient, so that must not change.
std::optional<at::Tensor> grad(const at::Tensor& self, bool present) {
  const at::Tensor& gradient = self.grad();
  TORCH_CHECK(gradient.defined() == present, "this tensor had ", present ? "a" : "no",
              " .grad when the graph was recorded, and now it has ", present ? "none" : "one");
  return present ? std::optional(gradient) : std::nullopt;
}

void set_grad(const at::Tensor& self, const std::optional<at::Tensor>& gradient) {
  self.mutable_grad() = gradient.value_or(at::Tensor());
}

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

void check_speculation(bool holds) {
  if (!holds) throw FailedSpeculation();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def("manual_seed(Generator? generator, int seed) -> ()", manual_seed);
  library.def("get_rng_state(Generator? generator) -> Tensor", get_rng_state);
  library.def("set_rng_state(Generator? generator, Tensor state) -> ()", set_rng_state);
  library.def("check_layout(Tensor self, SymInt[] strides, SymInt? storage_offset=None) -> ()",
              check_layout);
  library.def("grad(Tensor(a) self, bool present) -> Tensor?", grad);
  library.def("set_grad(Tensor(a!) self, Tensor? grad) -> ()", set_grad);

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

  library.def("expect(bool holds) -> ()", check_speculation);
  library.def("expect_rank(Tensor self, int rank) -> ()",
              [](const at::Tensor& self, int64_t rank) { check_speculation(self.dim() == rank); });
  library.def("expect_same(Tensor self, Tensor other, bool same) -> ()",
              [](const at::Tensor& self, const at::Tensor& other, bool same) {
                check_speculation(self.is_same(other) == same);
              });
  library.def("expect_count(Tensor[] tensors, int count) -> ()",
              [](const c10::List<at::Tensor>& tensors, int64_t count) {
                check_speculation(std::cmp_equal(tensors.size(), count));
              });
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
