#include "fxx/runtime/input_check.h"

#include <ATen/core/TensorBase.h>

#include "fxx/ir/print.h"

namespace fxx {
namespace {

template <class T>
std::string differs(const char* what, const T& given, const T& recorded) {
  return c10::str("has ", what, ' ', given, ", but the program was exported with ", what, ' ',
                  recorded);
}

}  // namespace

std::optional<std::string> find_mismatch(const at::TensorBase& tensor, const TensorSpec& recorded,
                                         const Sensitivity& sensitivity) {
  using Shape = c10::SymIntArrayRef;
  if (tensor.layout() != c10::kStrided || tensor.is_nested()) return "is not a strided tensor";
  if (!tensor.sym_sizes().equals(recorded.sizes)) {
    return differs<Shape>("shape", tensor.sym_sizes(), recorded.sizes);
  }
  if (tensor.scalar_type() != recorded.dtype) {
    return differs("dtype", dtype_name(tensor.scalar_type()), dtype_name(recorded.dtype));
  }
  if (tensor.device() != recorded.device)
    return differs("device", tensor.device(), recorded.device);
  if (sensitivity.storage_offsets && tensor.sym_storage_offset() != recorded.storage_offset) {
    return differs("storage offset", tensor.sym_storage_offset(), recorded.storage_offset);
  }
  if (!sensitivity.strides) return std::nullopt;
  for (size_t d = 0; d < recorded.sizes.size(); ++d) {
    if (recorded.sizes[d] > 1 && tensor.sym_strides()[d] != recorded.strides[d]) {
      return differs<Shape>("strides", tensor.sym_strides(), recorded.strides) +
             ", and the model depends on the layout of its tensors";
    }
  }
  return std::nullopt;
}

}  // namespace fxx
