#include "fxx/targets/cpu/int8/qparams.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_like.h>

#include <bit>
#include <cmath>
#include <span>

namespace fxx::int8 {
namespace {

/// The compiler makes vector code of a loop whose length it knows.
constexpr int64_t kBlock = 64;

template <class To, class From, class F>
void convert_block(To* __restrict to, const From* __restrict from, F f) {
  for (int64_t i = 0; i < kBlock; ++i) to[i] = f(from[i]);
}

/// The bits of a magnitude order as it does, with NaN above infinity.
int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

/// `check` sees each block of the source while that is in the cache.
template <class To, class From, class F, class Check>
at::Tensor convert(const at::Tensor& source, F f, Check check) {
  at::Tensor result = at::empty_like(source, c10::CppTypeToScalarType<To>::value);
  at::TensorIterator elements = at::TensorIteratorConfig()
                                    .check_all_same_dtype(false)
                                    .add_output(result)
                                    .add_const_input(source)
                                    .build();
  elements.for_each([f, check](char** data, const int64_t* strides, int64_t count) {
    auto* to = reinterpret_cast<To*>(data[0]);
    const auto* from = reinterpret_cast<const From*>(data[1]);
    const int64_t to_step = strides[0] / int64_t{sizeof(To)};
    const int64_t from_step = strides[1] / int64_t{sizeof(From)};
    int64_t i = 0;
    for (; to_step == 1 && from_step == 1 && i + kBlock <= count; i += kBlock) {
      check(std::span<const From, kBlock>(from + i, kBlock));
      convert_block(to + i, from + i, f);
    }
    for (; i < count; ++i) {
      check(std::span<const From, 1>(from + (i * from_step), 1));
      to[i * to_step] = f(from[i * from_step]);
    }
  });
  return result;
}

auto encoder(QParams grid) {
  // The half makes truncation round.
  return [inverse = 1 / grid.scale, offset = static_cast<float>(grid.zero_point) + 0.5F](float x) {
    const float shifted = (x * inverse) + offset;
    const float positive = std::isgreater(shifted, 0.F) ? shifted : 0.F;
    return static_cast<uint8_t>(
        static_cast<int32_t>(std::isless(positive, 255.F) ? positive : 255.F));
  };
}

}  // namespace

QParams QParams::of(const at::Tensor& stored) {
  TORCH_CHECK(stored.is_cpu() && stored.scalar_type() == at::kFloat && stored.sizes().equals({2}),
              "a grid is a scale and a zero point in a float32 tensor on the CPU, but this is a ",
              stored.toString(), " of the sizes ", stored.sizes(),
              ". A quantized module cannot change its dtype or device");
  const float scale = stored.const_data_ptr<float>()[0];
  const float zero_point = stored.const_data_ptr<float>()[stored.stride(0)];
  TORCH_CHECK(std::isnormal(scale) && scale > 0 && zero_point >= 0 && zero_point <= 255 &&
                  zero_point == std::floor(zero_point),
              "a grid needs a positive scale and a whole zero point from 0 to 255, but has ", scale,
              " and ", zero_point);
  return {scale, static_cast<int64_t>(zero_point)};
}

uint8_t QParams::code(float value) const { return encoder(*this)(value); }

at::Tensor quantize(const at::Tensor& values, QParams grid, bool finite) {
  using Limits = std::numeric_limits<float>;
  const int32_t largest = magnitude_bits(finite ? Limits::max() : Limits::infinity());
  return convert<uint8_t, float>(values, encoder(grid), [largest](auto block) {
    int32_t slack = 0;
    for (const float value : block) slack |= largest - magnitude_bits(value);
    TORCH_CHECK(slack >= 0,
                "an int8 layer got NaN or an infinity, for which no byte stands. Replace those "
                "first, with torch.nan_to_num for example, or use the float model");
  });
}

at::Tensor dequantize(const at::Tensor& codes, QParams grid) {
  return convert<float, uint8_t>(
      codes,
      [scale = grid.scale, zero = static_cast<int32_t>(grid.zero_point)](uint8_t code) {
        return static_cast<float>(code - zero) * scale;
      },
      [](auto) {});
}

}  // namespace fxx::int8
