#pragma once

#include "fxx/record/recorder.h"

namespace fxx {

/// The fake tensors that a C++ program has been given. It keeps none of them alive.
class Fakes {
 public:
  void add(const at::Tensor& tensor, const Recorder& recorder);
  /// After a change of shape in place, the earlier nodes on that memory describe it no longer.
  void forget_views_of(const at::Tensor& tensor);
  /// `torch::tensor` and `data()` copy a `TensorImpl` without the dispatcher. This records such a
  /// copy as a `detach` of the tensor that it came from.
  void adopt(const at::Tensor& tensor, Recorder& recorder);

  /// Those that someone still holds, each with a node that gives it.
  std::vector<std::pair<at::Tensor, Node*>> alive() const;

 private:
  struct Fake {
    Pin<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Pin<c10::StorageImpl> storage;
    Node* node;
    bool is_described = true;
  };
  std::unordered_map<const c10::StorageImpl*, std::vector<Fake>> by_storage_;
};

}  // namespace fxx
