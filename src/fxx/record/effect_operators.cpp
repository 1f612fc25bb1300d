// Operators for what Python programs do to tensors and generators without the dispatcher.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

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

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def("manual_seed(Generator? generator, int seed) -> ()", manual_seed);
  library.def("get_rng_state(Generator? generator) -> Tensor", get_rng_state);
  library.def("set_rng_state(Generator? generator, Tensor state) -> ()", set_rng_state);
  library.def("check_layout(Tensor self, SymInt[] strides, SymInt? storage_offset=None) -> ()",
              check_layout);
  library.def("grad(Tensor(a) self, bool present) -> Tensor?", grad);
  library.def("set_grad(Tensor(a!) self, Tensor? grad) -> ()", set_grad);
}

}  // namespace fxx
