// An elementwise task as CUDA C++. Sizes and strides are parameters, so one kernel serves many
// tasks.
//
// A thread holds a few values of each instruction in registers. If the task reduces, a group of
// threads holds a whole row. Otherwise the threads take the elements as they come.
#pragma once

#include <string>

#include "fxx/targets/cpu/tasks.h"

namespace fxx::cuda {

/// A longer row would not fit the registers of a block.
constexpr int64_t kLongestRow = 8192;
constexpr const char* kKernelName = "fxx_fused";

struct Source {
  std::string text;
  /// The kernel's one parameter has the address of each access, and then these.
  std::vector<uint32_t> numbers;
  uint32_t blocks;
  std::array<uint32_t, 2> threads;
};

/// The task must have fewer than 2^31 elements, and so must the memory that each access spans.
Source write_source(const kernels::Elementwise& task);

}  // namespace fxx::cuda
