#include "fxx/plan/buffers.h"

#include "fxx/shape/fake_tensor.h"

namespace fxx::plan {

at::Tensor Buffers::add(const Layout& layout, Buffer::Kind kind) {
  const c10::Storage storage = fake_storage(static_cast<int64_t>(layout.bytes()), at::kCPU);
  ids_.emplace(storage.unsafeGetStorageImpl(), std::pair(all_.size(), storage));
  all_.push_back({kind, layout.bytes()});
  return layout.on(storage);
}

bool Buffers::is_stand_in(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.is_cpu() && tensor.numel() > 0 &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() == nullptr;
}

BufferId Buffers::id_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto [found, is_new] =
      ids_.emplace(storage.unsafeGetStorageImpl(), std::pair(all_.size(), storage));
  if (is_new)
    all_.push_back(
        {.kind = Buffer::Kind::Constant, .storage = weights_.unpacked(tensor).storage()});
  return found->second.first;
}

View Buffers::view_of(const at::Tensor& tensor) {
  return {id_of(tensor), tensor.storage_offset(), Layout::of(tensor)};
}

kernels::BufferRef Buffers::place_of(const at::Tensor& tensor) {
  return {id_of(tensor), tensor.storage_offset()};
}

bool Buffers::may_pack(const at::Tensor& tensor) {
  const Buffer& buffer = (*this)[tensor];
  return buffer.kind == Buffer::Kind::Constant ||
         (weights_.may_pack_inputs && buffer.is_input && !buffer.is_updated);
}

}  // namespace fxx::plan
