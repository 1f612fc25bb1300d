// The numbers and names of PyTorch's schema, and the limits of what is read.
#pragma once

#include <c10/core/Layout.h>
#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <string_view>

#include "fxx/ir/builtin.h"

namespace fxx::archive {

constexpr int kSchemaMajor = 8;
constexpr int kSchemaMinor = 20;
constexpr int kOpsetVersion = 10;
/// Of what stands under the keys named `fxx`.
constexpr int kExtensionVersion = 2;
/// In the order of `Condition::Kind`.
constexpr auto kConditionKinds = std::to_array<std::string_view>(
    {"grad_mode", "inference_mode", "default_dtype", "setting", "requires_grad", "same_tensor",
     "is_leaf", "attribute", "size"});
/// In the order of `InputKind`.
constexpr auto kInputKinds =
    std::to_array<std::string_view>({"parameter", "buffer", "tensor_constant", "user_input"});

constexpr size_t kMaxJsonBytes = size_t{256} << 20;
constexpr int kMaxJsonDepth = 256;
constexpr size_t kMaxExpressionLength = size_t{1} << 16;
constexpr int kMaxExpressionDepth = 128;
/// Besides what its tensors take, a file may unpack to this many times its size, or to
/// `kMaxJsonBytes`.
constexpr size_t kMaxInflation = 16;

template <class T>
struct Encoding {
  T value;
  int number;
};

template <class T>
constexpr auto codes_of() {
  if constexpr (std::is_same_v<T, c10::ScalarType>) {
    using enum c10::ScalarType;
    return std::to_array<Encoding<T>>({{Byte, 1},
                                       {Char, 2},
                                       {Short, 3},
                                       {Int, 4},
                                       {Long, 5},
                                       {Half, 6},
                                       {Float, 7},
                                       {Double, 8},
                                       {ComplexHalf, 9},
                                       {ComplexFloat, 10},
                                       {ComplexDouble, 11},
                                       {Bool, 12},
                                       {BFloat16, 13},
                                       {UInt16, 28},
                                       {Float8_e4m3fn, 29},
                                       {Float8_e5m2, 30},
                                       {Float8_e4m3fnuz, 31},
                                       {Float8_e5m2fnuz, 32},
                                       {Float8_e8m0fnu, 33},
                                       {UInt32, 34},
                                       {UInt64, 35}});
  } else if constexpr (std::is_same_v<T, c10::Layout>) {
    return std::to_array<Encoding<T>>({{c10::kSparse, 1},
                                       {c10::kSparseCsr, 2},
                                       {c10::kSparseCsc, 3},
                                       {c10::kSparseBsr, 4},
                                       {c10::kSparseBsc, 5},
                                       {c10::kMkldnn, 6},
                                       {c10::kStrided, 7}});
  } else {
    using enum c10::MemoryFormat;
    return std::to_array<Encoding<T>>(
        {{Contiguous, 1}, {ChannelsLast, 2}, {ChannelsLast3d, 3}, {Preserve, 4}});
  }
}

/// The target of a node that calls a builtin.
inline std::string target_of(Builtin builtin) {
  if (builtin == Builtin::Sqrt) return "torch.sym_sqrt";
  const auto [module, function, arity] = info(builtin);
  return c10::str(module == "operator" ? "_" : "", module, '.', function);
}

constexpr std::string_view kGradBlock = "torch.ops.higher_order.wrap_with_set_grad_enabled";
constexpr std::string_view kAutocastBlock = "torch.ops.higher_order.wrap_with_autocast";

}  // namespace fxx::archive
