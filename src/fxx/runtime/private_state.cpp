#include "fxx/runtime/private_state.h"

#include <ATen/ops/empty.h>

#include <unordered_map>

#include "fxx/runtime/pages.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {

void make_private(std::span<at::Tensor> state, std::span<const at::Tensor> originals) {
  std::unordered_map<const c10::StorageImpl*, c10::Storage> copies;
  for (const at::Tensor& original : originals) {
    if (original.has_storage()) copies[original.storage().unsafeGetStorageImpl()];
  }
  for (at::Tensor& tensor : state) {
    tensor = is_plain(tensor) ? tensor.detach().resolve_conj().resolve_neg() : tensor.clone();
    if (!is_plain(tensor)) continue;
    const auto found = copies.find(tensor.storage().unsafeGetStorageImpl());
    if (found == copies.end()) continue;
    c10::Storage& copy = found->second;
    const at::TensorOptions options = tensor.options();
    if (!copy) {
      const at::Tensor bytes = at::empty({0}, options.dtype(at::kByte)).set_(tensor.storage());
      copy = empty_on_pages(bytes.sizes(), bytes.options()).copy_(bytes).storage();
    }
    tensor = at::empty({0}, options)
                 .set_(copy, tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }
}

}  // namespace fxx
