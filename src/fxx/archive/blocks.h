// The memory that tensors occupy. A file has those bytes, and none of what lies around or between
// them in their storage, which may be somebody's data set.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

namespace fxx::archive {

/// Tensors, and a stretch of memory that has them all.
class Block {
 public:
  /// Tensors that overlap or adjoin end up in one block. An empty one is alone.
  static std::vector<Block> partition(std::span<const at::Tensor> tensors);
  /// A block for each value of `key`, which gets the index of a tensor. The conjugate and negative
  /// bits and the dtype are part of every key.
  std::vector<Block> split(const std::function<bool(size_t)>& key) const;

  struct Member {
    size_t index;  ///< Among those that were partitioned.
    at::Tensor tensor;
  };
  const std::vector<Member>& members() const { return members_; }
  /// Where a member starts, in its own elements.
  int64_t offset_of(const at::Tensor& tensor) const;
  size_t size() const { return end_ - begin_; }
  /// Whether the dense members leave no gap, on one storage.
  bool is_solid() const;
  bool is_mostly_gaps() const;

  /// The stretch as a tensor of bytes, with zeros where no member is.
  at::Tensor bytes() const;
  /// For a block that was split off: the stretch as numbers of its dtype.
  at::Tensor values() const;

 private:
  explicit Block(std::vector<Member> members);

  std::vector<Member> members_;  ///< By address.
  uintptr_t begin_;
  uintptr_t end_;
};

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset);

/// Equal tensors whose storage holds nothing else. Those of one dtype share memory as they did.
/// They keep their strides, unless that is mostly gaps and `strides_matter` is false.
std::vector<at::Tensor> trimmed(std::vector<at::Tensor> tensors, bool strides_matter);

}  // namespace fxx::archive
