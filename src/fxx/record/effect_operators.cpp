// Operators for what Python programs do to tensors and generators without the dispatcher.
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace fxx {
namespace {

void manual_seed(std::optional<at::Generator> given, int64_t seed) {
 TORCH_CHECK(given, "manual_seed needs a generator");
 at::Generator& generator = *given;
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(static_cast<uint64_t>(seed));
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def("manual_seed(Generator? generator, int seed) -> ()", manual_seed);
  library.def("grad(Tensor(a) self, bool present) -> Tensor?", grad);
  library.def("set_grad(Tensor(a!) self, Tensor? grad) -> ()", set_grad);
}

}  // namespace fxx
