// While a plan is made, a tensor that a call will compute is a *stand-in*: an ordinary tensor whose
// storage has no memory, and names a buffer. So ATen's own view operators work out its views.
// Any other tensor is a constant.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/plan/layout.h"
#include "fxx/plan/plan.h"
#include "fxx/plan/weights.h"

namespace fxx::plan {

class Buffers {
 public:
  explicit Buffers(const Weights& weights) : weights_(weights) {}

  /// A stand-in that spans a new buffer.
  at::Tensor add(const Layout& layout, Buffer::Kind kind = Buffer::Kind::Arena);
  static bool is_stand_in(const at::Tensor& tensor);

  /// A constant gets its buffer when it is first asked for, and so does a weight that was packed.
  BufferId id_of(const at::Tensor& tensor);
  View view_of(const at::Tensor& tensor);
  kernels::BufferRef place_of(const at::Tensor& tensor);
  Buffer& operator[](const at::Tensor& tensor) { return all_[id_of(tensor)]; }
  /// Whether a copy that is made of it now would serve later calls.
  bool may_pack(const at::Tensor& tensor);

  size_t size() const { return all_.size(); }
  std::vector<Buffer> take() { return std::move(all_); }

 private:
  const Weights& weights_;
  std::vector<Buffer> all_;
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<BufferId, c10::Storage>> ids_;
};

}  // namespace fxx::plan
