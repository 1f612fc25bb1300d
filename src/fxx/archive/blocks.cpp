#include "fxx/archive/blocks.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>

#include "fxx/ir/refusal.h"
#include "fxx/shape/tensors.h"

namespace fxx::archive {
namespace {

/// Memory is mostly gaps if it is this many times as large as the elements in it.
constexpr size_t kSparseness = 4;

uintptr_t begin_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

uintptr_t end_of(const at::Tensor& tensor) { return begin_of(tensor) + spanned_bytes(tensor); }

/// The bytes of the elements of a tensor like `like`, at `offset` in `storage`. They are copied as
/// bytes, because a copy of numbers may change the bits that another dtype sees.
at::Tensor bytes_like(const at::Tensor& like, c10::Storage storage, size_t offset) {
  const int64_t width = like.element_size();
  c10::DimVector sizes = {width};
  c10::DimVector strides = {1};
  for (int64_t d = 0; d < like.dim(); ++d) {
    if (like.size(d) == 1 || (like.size(d) > 1 && like.stride(d) == 0)) continue;
    sizes.push_back(like.size(d));
    strides.push_back(like.stride(d) * width);
  }
  return tensor_on(std::move(storage), at::kByte, sizes, strides, static_cast<int64_t>(offset));
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  return bytes_like(tensor, tensor.storage(), tensor.storage_offset() * tensor.itemsize());
}

}  // namespace

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

Block::Block(std::vector<Member> members)
    : members_(std::move(members)), begin_(begin_of(members_[0].tensor)), end_(begin_) {
  // The narrower elements are then aligned too.
  const at::Tensor& widest =
      std::ranges::max_element(members_, {}, [](auto& m) { return m.tensor.itemsize(); })->tensor;
  begin_ -= (begin_ - begin_of(widest)) % widest.itemsize();
  for (const auto& [index, tensor] : members_) {
    end_ = std::max(end_, end_of(tensor));
    if ((begin_of(tensor) - begin_) % tensor.itemsize() != 0)
      refuse(Reason::NotPortable, "a tensor that starts inside an element of another");
  }
}

std::vector<Block> Block::partition(std::span<const at::Tensor> tensors) {
  std::vector<Member> sorted;
  for (const at::Tensor& tensor : tensors) sorted.push_back({sorted.size(), tensor});
  std::ranges::sort(sorted, {}, [](const Member& member) {
    const c10::Device device = member.tensor.device();
    return std::tuple(member.tensor.numel() == 0, device.type(), device.index(),
                      begin_of(member.tensor), member.index);
  });
  std::vector<Block> blocks;
  for (auto next = sorted.begin(); next != sorted.end();) {
    const auto first = next;
    uintptr_t end = end_of(first->tensor);
    const auto joins = [&](const at::Tensor& tensor) {
      if (tensor.numel() == 0 || tensor.device() != first->tensor.device()) return false;
      return begin_of(tensor) < end ||
             (begin_of(tensor) == end && tensor.is_alias_of(first->tensor));
    };
    for (++next; next != sorted.end() && joins(next->tensor); ++next)
      end = std::max(end, end_of(next->tensor));
    blocks.push_back(Block({first, next}));
  }
  // Addresses differ from run to run, and a file should not.
  std::ranges::sort(blocks, {}, [](const Block& block) { return block.members_[0].index; });
  return blocks;
}

std::vector<Block> Block::split(const std::function<bool(size_t)>& key) const {
  std::map<std::tuple<bool, bool, bool, c10::ScalarType>, std::vector<Member>> groups;
  for (const Member& member : members_) {
    const at::Tensor& tensor = member.tensor;
    groups[{tensor.is_conj(), tensor.is_neg(), key(member.index), tensor.scalar_type()}].push_back(
        member);
  }
  std::vector<Block> parts;
  parts.reserve(groups.size());
  for (auto& [kind, members] : groups) parts.push_back(Block(std::move(members)));
  return parts;
}

int64_t Block::offset_of(const at::Tensor& tensor) const {
  return static_cast<int64_t>((begin_of(tensor) - begin_) / tensor.itemsize());
}

bool Block::is_mostly_gaps() const {
  size_t used = 0;
  for (const Member& member : members_) used += member.tensor.nbytes();
  return used < size() / kSparseness;
}

bool Block::is_solid() const {
  uintptr_t covered = begin_;
  for (const auto& [index, tensor] : members_) {
    if (begin_of(tensor) <= covered && tensor.is_non_overlapping_and_dense() &&
        tensor.is_alias_of(members_[0].tensor))
      covered = std::max(covered, end_of(tensor));
  }
  return covered == end_;
}

at::Tensor Block::bytes() const {
  const at::Tensor& first = members_[0].tensor;
  const auto count = static_cast<int64_t>(size());
  if (count > 0 && is_solid())
    return tensor_on(first.storage(), at::kByte, count, 1,
                     first.storage_offset() * first.element_size());
  at::Tensor bytes = at::zeros(count, at::device(first.device()).dtype(at::kByte));
  for (const auto& [index, tensor] : members_)
    bytes_like(tensor, bytes.storage(), begin_of(tensor) - begin_).copy_(bytes_of(tensor));
  return bytes;
}

at::Tensor Block::values() const {
  const at::Tensor& like = members_[0].tensor;
  const at::Tensor raw = bytes();
  const int64_t width = like.element_size();
  const at::Tensor flat = tensor_on(raw.storage(), like.scalar_type(), raw.numel() / width, 1,
                                    raw.storage_offset() / width);
  flat._set_conj(like.is_conj());
  flat._set_neg(like.is_neg());
  return flat.resolve_conj().resolve_neg();
}

std::vector<at::Tensor> trimmed(std::vector<at::Tensor> tensors, bool strides_matter) {
  for (at::Tensor& tensor : tensors) {
    if (!strides_matter && tensor.nbytes() < spanned_bytes(tensor) / kSparseness)
      tensor = tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  for (const Block& block : Block::partition(tensors)) {
    const std::vector<Block> parts = block.split([](size_t) { return false; });
    for (const Block& part : parts) {
      at::Tensor values = part.values();
      if (parts.size() > 1 || values.storage().nbytes() > values.nbytes()) values = values.clone();
      for (const auto& [index, tensor] : part.members()) {
        tensors[index] = tensor_on(values.storage(), tensor.scalar_type(), tensor.sizes(),
                                   tensor.strides(), part.offset_of(tensor))
                             .set_requires_grad(tensor.requires_grad());
      }
    }
  }
  return tensors;
}

}  // namespace fxx::archive
