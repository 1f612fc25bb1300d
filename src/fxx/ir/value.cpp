#include "fxx/ir/value.h"

#include <ATen/core/TensorBase.h>

namespace fxx {

TensorSpec TensorSpec::of(const at::TensorBase& tensor) {
  return {Sizes(tensor.sym_sizes()),
          Sizes(tensor.sym_strides()),
          tensor.sym_storage_offset(),
          tensor.scalar_type(),
          tensor.device(),
          tensor.requires_grad()};
}

}  // namespace fxx
