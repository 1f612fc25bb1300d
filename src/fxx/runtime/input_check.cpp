#include "fxx/runtime/input_check.h"

#include <ATen/core/TensorBase.h>

#include "fxx/ir/print.h"
#include "fxx/shape/strides.h"

namespace fxx {
namespace {

template <class T>
std::string differs(const char* what, const T& given, const T& recorded) {
  return c10::str("has ", what, ' ', given, ", but the program was exported with ", what, ' ',
                  recorded);
}

}  // namespace

std::optional<std::string> find_mismatch(const at::TensorBase& tensor, const TensorSpec& recorded,
                                         bool strides_matter) {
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
  if (strides_matter && !strides_agree(recorded.sizes, tensor.sym_strides(), recorded.strides)) {
    return differs<Shape>("strides", tensor.sym_strides(), recorded.strides) +
           ", and the model depends on the layout of its tensors";
  }
  return std::nullopt;
}

}  // namespace fxx
