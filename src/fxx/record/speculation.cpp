#include "fxx/record/speculation.h"

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace fxx {
namespace {

void check_speculation(bool holds) {
  if (!holds) throw FailedSpeculation();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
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

}  // namespace fxx
