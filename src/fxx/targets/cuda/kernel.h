// Elementwise tasks as kernels for a GPU, compiled by NVRTC once in each process.
#pragma once

#include "fxx/targets/cuda/driver.h"
#include "fxx/targets/cuda/source.h"

namespace fxx::cuda {

struct Kernel {
  void launch(kernels::Buffers buffers, Handle stream) const;

  kernels::Elementwise task;
  Source source;  ///< Without its text.
  Handle function;
};

/// One for each task, on the current device. Those that are new are compiled side by side.
std::vector<Kernel> make_kernels(std::vector<kernels::Elementwise> tasks);

}  // namespace fxx::cuda
