// The headers of this folder are compiled once for each instruction set, into its own namespace.
#pragma once

#include "fxx/targets/cpu/vector/attention.h"
#include "fxx/targets/cpu/vector/elementwise.h"
#include "fxx/targets/cpu/vector/gemm.h"
#include "fxx/targets/cpu/vector/window.h"

namespace fxx::kernels::CPU_CAPABILITY {

constexpr Kernels all(std::string_view name) noexcept {
  return {name, kPanelWidth, pack, run_elementwise, run_gemm, run_attention, run_window};
}

}  // namespace fxx::kernels::CPU_CAPABILITY
