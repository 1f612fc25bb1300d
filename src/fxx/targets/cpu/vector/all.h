// The headers of this folder are compiled once for each instruction set, into its own namespace.
#pragma once

#include "fxx/targets/cpu/vector/attention.h"
#include "fxx/targets/cpu/vector/attention_backward.h"
#include "fxx/targets/cpu/vector/elementwise.h"
#include "fxx/targets/cpu/vector/few_queries.h"
#include "fxx/targets/cpu/vector/gemm.h"
#include "fxx/targets/cpu/vector/moments.h"
#include "fxx/targets/cpu/vector/window.h"
#include "fxx/targets/cpu/vector/winograd.h"
#include "fxx/targets/cpu/vector/winograd_gradient.h"

namespace fxx::kernels::CPU_CAPABILITY {

inline void run_product(const Gemm& task, Buffers buffers) {
  if (task.method == Gemm::Method::Blas) return run_blas(task, buffers);
  if (task.method != Gemm::Method::Winograd || !run_winograd(task, buffers))
    run_gemm(task, buffers);
}

inline void attend(const Attention& task, Buffers buffers) {
  (task.has_few_queries() ? run_few_queries : run_attention)(task, buffers);
}

constexpr Kernels all(std::string_view name) noexcept {
  return {name,
          kPanelWidth,
          pack,
          unpack,
          pack_nibbles,
          run_elementwise,
          run_product,
          attend,
          run_attention_backward,
          run_window,
          run_weight_gradient,
          run_moments};
}

}  // namespace fxx::kernels::CPU_CAPABILITY
