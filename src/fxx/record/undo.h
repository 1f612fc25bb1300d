// Takes back what operators did to tensors and generators that outlive them.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace fxx {

class Undo {
 public:
  void save(const at::Tensor& tensor);
  /// Only the elements that `tensor[indices]` reads.
  void save(const at::Tensor& tensor, c10::List<std::optional<at::Tensor>> indices);
  void save(at::Generator generator);
  /// Puts back the values, the version counters and the generators' states.
  void restore();

 private:
  struct Memory {
    at::Tensor owner;
    at::Tensor span;
    at::Tensor copy;
    int64_t version;
    std::optional<c10::List<std::optional<at::Tensor>>> indices;
  };
  std::vector<Memory> memory_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace fxx
