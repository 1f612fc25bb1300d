// What the native kernels can be asked to do. A task is plain data with every size and stride
// worked out, so running one takes no dispatch, no check and no allocation.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace fxx::kernels {

using Dims = c10::DimVector;
constexpr size_t kMaxRank = 12;

/// The address of each buffer in one call.
using Buffers = std::byte* const*;

struct BufferRef {
  uint32_t buffer = 0;
  int64_t offset = 0;  ///< In elements.

  template <class T>
  T* in(Buffers buffers) const {
    return reinterpret_cast<T*>(buffers[buffer]) + offset;
  }
  /// The same place, with its offset in bytes.
  BufferRef in_bytes(c10::ScalarType dtype) const {
    return {buffer, offset * static_cast<int64_t>(c10::elementSize(dtype))};
  }
};

// X(enumerator, name, number of operands). A truth is 1 or 0.
#define FXX_ARITHMETIC(X)                \
  X(Neg, "neg", 1)                       \
  X(Abs, "abs", 1)                       \
  X(Sqrt, "sqrt", 1)                     \
  X(Rsqrt, "rsqrt", 1)                   \
  X(Exp, "exp", 1)                       \
  X(Expm1, "expm1", 1)                   \
  X(Log, "log", 1)                       \
  X(Log1p, "log1p", 1)                   \
  X(Sin, "sin", 1)                       \
  X(Cos, "cos", 1)                       \
  X(Tanh, "tanh", 1)                     \
  X(Erf, "erf", 1)                       \
  X(Floor, "floor", 1)                   \
  X(Ceil, "ceil", 1)                     \
  X(Round, "round", 1)                   \
  X(Trunc, "trunc", 1)                   \
  X(Relu, "relu", 1)                     \
  X(Relu6, "relu6", 1)                   \
  X(Sigmoid, "sigmoid", 1)               \
  X(Silu, "silu", 1)                     \
  X(Gelu, "gelu", 1)                     \
  X(GeluTanh, "gelu_tanh", 1)            \
  X(GeluSlope, "gelu_slope", 1)          \
  X(GeluTanhSlope, "gelu_tanh_slope", 1) \
  X(Hardsigmoid, "hardsigmoid", 1)       \
  X(Hardswish, "hardswish", 1)           \
  X(ToHalf, "to_half", 1)                \
  X(ToBFloat16, "to_bfloat16", 1)        \
  X(Add, "add", 2)                       \
  X(Sub, "sub", 2)                       \
  X(Mul, "mul", 2)                       \
  X(Div, "div", 2)                       \
  X(Pow, "pow", 2)                       \
  X(Maximum, "maximum", 2)               \
  X(Minimum, "minimum", 2)               \
  X(AtLeast, "at_least", 2)              \
  X(AtMost, "at_most", 2)                \
  X(Eq, "eq", 2)                         \
  X(Ne, "ne", 2)                         \
  X(Lt, "lt", 2)                         \
  X(Le, "le", 2)                         \
  X(MultiplyAdd, "multiply_add", 3)      \
  X(Where, "where", 3)

// `Spread` repeats one number for each row along that row, and the reductions do the opposite.
// `SwapHalves` exchanges the two halves of each row. `Gather` loads the row that such a number
// names, from a dense table of `constant` rows.
#define FXX_OPS(X)                \
  FXX_ARITHMETIC(X)               \
  X(Constant, "constant", 0)      \
  X(Load, "load", 0)              \
  X(Store, "store", 1)            \
  X(Spread, "spread", 1)          \
  X(SwapHalves, "swap_halves", 1) \
  X(Gather, "gather", 1)          \
  X(ColumnSum, "column_sum", 1)   \
  X(RowSum, "row_sum", 1)         \
  X(RowMean, "row_mean", 1)       \
  X(RowMax, "row_max", 1)

enum class Op : uint8_t {
#define FXX_ENUMERATOR(name, ...) name,
  FXX_OPS(FXX_ENUMERATOR)
#undef FXX_ENUMERATOR
};

struct OpInfo {
  std::string_view name;
  size_t arity;
};

constexpr OpInfo info(Op op) {
#define FXX_INFO(enumerator, name, arity) OpInfo{name, arity},
  constexpr std::array kInfos = {FXX_OPS(FXX_INFO)};
#undef FXX_INFO
  return kInfos[static_cast<size_t>(op)];
}

/// It writes to memory, and has no value. A `ColumnSum` stores the sum of all rows times its
/// constant, as dense floats.
constexpr bool is_store(Op op) { return op == Op::Store || op == Op::ColumnSum; }

/// A list of instructions over rows of `length` elements. It runs a block at a time: several rows,
/// or a piece of a long one. A register holds one value for the whole block.
struct Elementwise {
  static constexpr size_t kMaxInstructions = 256;
  static constexpr int16_t kNone = -1;

  struct Access {
    BufferRef place;
    c10::ScalarType dtype;
    Dims row_strides;
    int64_t step;       ///< Along a row.
    bool is_dense;      ///< Whether a block lies in memory as it would in a register.
    bool is_invariant;  ///< Whether all blocks are the same.
  };
  struct Instruction {
    Op op;
    bool per_row = false;               ///< Whether its value has one number for each row.
    std::array<int16_t, 3> operands{};  ///< Earlier instructions.
    int16_t access = kNone;  ///< Of a load, a gather or a store. Any other may write there.
    int16_t result = kNone;  ///< A register.
    double constant = 0;
  };

  bool is_double = false;
  Dims rows;
  int64_t length = 1;
  int64_t block_rows = 1;
  int64_t block_length = 1;
  int64_t register_count = 0;
  std::vector<Access> accesses;
  std::vector<Instruction> code;
};

/// What a layer makes of its sums: `activation((sums + bias) * scale + shift + residual)`.
struct Epilogue {
  /// These three have one number for each channel. The scale and the shift come together.
  std::optional<BufferRef> bias;
  std::optional<BufferRef> scale;
  std::optional<BufferRef> shift;
  std::optional<BufferRef> residual;  ///< Laid out as the output.
  std::optional<Op> activation;
};

/// The weight of a product. Each column has a number for every tap of every channel.
struct Filter {
  struct Strides {
    int64_t column;
    int64_t channel;
    int64_t tap = 0;
  };

  int64_t depth() const { return channels * taps; }
  int64_t column_bytes() const { return depth() * static_cast<int64_t>(c10::elementSize(dtype)); }
  /// A product takes this many channels at a time, so that their weights stay in the cache.
  int64_t block_channels() const {
    constexpr int64_t kBlockDepth = 256;
    constexpr int64_t kWidestVector = 16;
    const int64_t blocks = (depth() + kBlockDepth - 1) / kBlockDepth;
    const int64_t vectors = (channels + (blocks * kWidestVector) - 1) / (blocks * kWidestVector);
    return std::min(vectors * kWidestVector, channels);
  }

  int64_t columns;
  int64_t channels;
  int64_t taps = 1;
  std::optional<Strides> strides;  ///< Nothing if it was packed ahead of time.
  /// A narrower one than float has one tap, and dense columns or dense channels.
  c10::ScalarType dtype = c10::kFloat;
};

/// The integers of a weight stand for `(code - zero) * scale`. Its columns are dense, and each is
/// cut into groups of channels.
struct Quantization {
  /// With more rows, the product takes longer than reading a byte for each code.
  static constexpr int64_t kMostNibbleRows = 4;

  /// One for each group of each column.
  struct Numbers {
    BufferRef place;
    c10::ScalarType dtype;
  };

  int64_t group;
  Numbers scale;
  std::optional<Numbers> zero;
  /// What `pack_nibbles` has made of all this. Its address may be null in any call.
  std::optional<BufferRef> nibbles;
};

/// Products of matrices, summed in float: `input @ weight` and an epilogue, for each batch.
///
/// A row of the input may be scattered over several runs. That makes a convolution such a product
/// with no copy of its patches: the rows are the pixels, and the runs are the taps of a patch.
struct Gemm {
  struct Matrices {
    BufferRef place;
    Dims batch_strides;
  };
  enum class Method : uint8_t {
    Direct,
    Winograd,  ///< For a 3 x 3 convolution with steps of 1, whose rows are images, lines and
               ///< pixels.
    BFloat16,  ///< The factors are rounded to it. The filter has one tap for all the runs, and an
               ///< even number of channels.
    Blas,  ///< libtorch's, for one batch. The rows are evenly spaced, and the weight is not packed.
  };

  Method method = Method::Direct;
  Dims batches;
  Dims rows;

  Matrices input;
  c10::ScalarType input_dtype = c10::kFloat;  ///< Only that method also takes its own dtype.
  Dims row_strides;
  /// Along a row. If it is not 1, the input is a matrix with dense columns, and the method is
  /// direct or BLAS.
  int64_t input_step = 1;
  /// Where each starts in a row. One may hold several taps if all channels are one block.
  std::vector<int64_t> runs = {0};

  Matrices weight;
  Filter filter;
  std::optional<Quantization> quantization;
  Epilogue epilogue;

  Matrices output;
  int64_t output_stride = 0;  ///< From row to row.

  /// The start of the next product's weight, in bytes. This one fetches it at its end.
  BufferRef next_weight;
  int64_t next_bytes = 0;
  bool streams =
      false;  ///< Whether to keep the weight out of the outer caches, if it is read once.
};

/// `softmax(query @ key.T * scale + mask) @ value` in float, for each head of each batch.
struct Attention {
  /// Up to this many queries are not worth packing the keys and values for.
  static constexpr int64_t kFewQueries = 4;
  /// Its rows are dense.
  struct Heads {
    BufferRef place;
    int64_t batch_stride;
    int64_t head_stride;
    int64_t row_stride;
  };
  enum class Masking : uint8_t { None, Causal, Bool, Float };

  bool has_few_queries() const {
    return queries <= kFewQueries && masking != Masking::Causal && !logsumexp;
  }

  /// Of all but a mask of truths. It is float unless the queries are few.
  c10::ScalarType dtype;
  int64_t batches;
  int64_t heads;
  int64_t group;  ///< How many heads share their keys and values.
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
  float scale;
  Masking masking;
  Heads query;
  Heads key;
  Heads value;
  Heads mask;
  Heads output;
  /// Whether both products round their factors to bfloat16. The depth is then even.
  bool in_bfloat16 = false;
  /// For the backward pass: the logarithm of each query's sum of exponentials.
  std::optional<Heads> logsumexp;
  /// What the weights and the gradient of the scores are rounded to. In training that is the dtype
  /// of the call, as in ATen, so that a run stays close to eager's.
  c10::ScalarType weight_dtype = c10::kFloat;
};

/// The gradients of an `Attention` in float, whose output and logarithms it reads.
struct AttentionBackward {
  Attention forward;
  Attention::Heads output;  ///< The one that is given.
  Attention::Heads query;
  Attention::Heads key;
  Attention::Heads value;
};

/// Slides a window over dense float images with the channels last, each channel on its own.
struct Window {
  /// The last gives the gradient of a weighted window's weight. Its `weight` is that of the output.
  enum class Kind : uint8_t { Weighted, Max, Mean, MeanWithPadding, WeightGradient };
  struct Axis {
    int64_t input;
    int64_t output;
    int64_t taps;
    int64_t stride = 1;
    int64_t padding = 0;
    int64_t dilation = 1;
  };

  static constexpr int kMostGradientTaps = 7;  ///< In a row.

  Kind kind;
  int64_t images;
  int64_t channels;
  Axis height;
  Axis width;
  BufferRef input;
  BufferRef output;
  BufferRef weight;   ///< For each tap, one number for each channel.
  Epilogue epilogue;  ///< Of a weighted window. It has no residual.
};

/// The gradient of the weight of a convolution with 3 x 3 taps, one group and no stride or
/// dilation.
struct WeightGradient {
  /// Dense floats with the channels last.
  struct Images {
    BufferRef place;
    int64_t height;
    int64_t width;
    int64_t channels;
  };

  int64_t images;
  Images gradient;  ///< Of the convolution's result.
  Images input;
  std::array<int64_t, 2> padding;
  BufferRef output;
  std::array<int64_t, 4> output_strides;
};

/// The statistics of a group norm, for dense float images with the channels last.
struct Moments {
  int64_t images;
  int64_t pixels;
  int64_t channels;
  int64_t groups;
  double epsilon;
  BufferRef input;
  /// For each channel of each image: its group's mean, and one over its deviation.
  BufferRef mean;
  BufferRef scale;
};

/// The kernels, as they were built for one instruction set.
struct Kernels {
  std::string_view name;
  int64_t panel_width;  ///< In columns.
  void (*pack)(const float* weight, const Filter&, float* panels);
  void (*unpack)(const float* panels, const Filter&, float* weight);
  /// Copies a quantized weight with four bits for each code. It allocates nothing if one needs
  /// more.
  void (*pack_nibbles)(const Gemm&, Buffers, c10::function_ref<void*(size_t bytes)> allocate);
  void (*elementwise)(const Elementwise&, Buffers);
  void (*gemm)(const Gemm&, Buffers);
  void (*attention)(const Attention&, Buffers);
  void (*attention_backward)(const AttentionBackward&, Buffers);
  void (*window)(const Window&, Buffers);
  void (*weight_gradient)(const WeightGradient&, Buffers);
  void (*moments)(const Moments&, Buffers);
};

/// Those for the instruction set that ATen chose, so `ATEN_CPU_CAPABILITY` holds for them too.
const Kernels& best();
/// Whether a call that reads so many bytes of weights is quicker if they pass by the outer caches.
bool should_stream(int64_t bytes);
/// Whether libtorch's BLAS beats the kernels on large products with a weight that is not packed.
bool is_blas_quicker();
/// Whether the processor has products of bfloat16, and oneDNN is there to use them.
bool has_bfloat16_products();
/// Whether `torch.set_float32_matmul_precision` also allows them for float.
bool may_round_to_bfloat16();

}  // namespace fxx::kernels
