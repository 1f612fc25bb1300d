// How sparse and MKL-DNN tensors keep their elements.
#pragma once

#include <ATen/core/TensorBase.h>

#include <array>

namespace fxx {

/// All of it that sizes do not tell and data does not decide.
struct Format {
  c10::Layout layout = c10::kStrided;
  c10::ScalarType index_dtype = c10::kLong;
  int8_t dense_dims = 0;           ///< The last ones, which each stored element has whole.
  std::array<int32_t, 2> block{};  ///< Zeros unless the layout has blocks.

  static Format of(const at::TensorBase& tensor);
  bool is_strided() const { return layout == c10::kStrided; }
  bool operator==(const Format&) const = default;
};

/// A strided tensor that answers with another layout. Unlike a real sparse tensor, it can have
/// symbolic sizes. No kernel may be given one.
at::TensorBase in_format(const at::TensorBase& strided, const Format& format);

}  // namespace fxx
