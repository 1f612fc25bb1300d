// From the dtype that a tensor has to the one that a kernel computes in, and back.
#pragma once

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// Calls `f` with a null pointer to the element type.
template <class F>
void with_element_type(c10::ScalarType dtype, const F& f) {
  switch (dtype) {
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define FXX_CASE(Type, name) \
  case c10::ScalarType::name: return f(static_cast<std::add_pointer_t<Type>>(nullptr));
    // NOLINTEND(bugprone-macro-parentheses)
    AT_FORALL_SCALAR_TYPES_AND3(Bool, Half, BFloat16, FXX_CASE)
#undef FXX_CASE
    default: return;
  }
}

/// As `with_element_type`, for the types that a kernel reads as floats.
template <class F>
void with_real_type(c10::ScalarType dtype, const F& f) {
  if (dtype == c10::kBFloat16) return f(static_cast<c10::BFloat16*>(nullptr));
  if (dtype == c10::kHalf) return f(static_cast<c10::Half*>(nullptr));
  f(static_cast<float*>(nullptr));
}

/// Likewise, with the codes of quantized weights.
template <class F>
void with_weight_type(c10::ScalarType dtype, const F& f) {
  if (dtype == c10::kChar) return f(static_cast<int8_t*>(nullptr));
  if (dtype == c10::kByte) return f(static_cast<uint8_t*>(nullptr));
  with_real_type(dtype, f);
}

/// One vector of floats, with the load folded into the widening. Those of `at::vec` load first.
C10_ALWAYS_INLINE Vec<float> widened(const float* from) { return Vec<float>::loadu(from); }

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#ifdef CPU_CAPABILITY_AVX512
#define FXX_WIDE(name) _mm512_##name
#define FXX_LOAD_16_BITS(from) _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))
#define FXX_LOAD_8_BITS(from) _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))
#else
#define FXX_WIDE(name) _mm256_##name
#define FXX_LOAD_16_BITS(from) _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))
#define FXX_LOAD_8_BITS(from) _mm_loadu_si64(from)
#endif
C10_ALWAYS_INLINE Vec<float> widened(const c10::BFloat16* from) {
  const Vec<int32_t> bits =
      FXX_WIDE(slli_epi32)(FXX_WIDE(cvtepu16_epi32)(FXX_LOAD_16_BITS(from)), 16);
  return at::vec::cast<float>(bits);
}
C10_ALWAYS_INLINE Vec<float> widened(const c10::Half* from) {
  return FXX_WIDE(cvtph_ps)(FXX_LOAD_16_BITS(from));
}
C10_ALWAYS_INLINE Vec<float> widened(const int8_t* from) {
  return FXX_WIDE(cvtepi32_ps)(FXX_WIDE(cvtepi8_epi32)(FXX_LOAD_8_BITS(from)));
}
C10_ALWAYS_INLINE Vec<float> widened(const uint8_t* from) {
  return FXX_WIDE(cvtepi32_ps)(FXX_WIDE(cvtepu8_epi32)(FXX_LOAD_8_BITS(from)));
}
#undef FXX_WIDE
#undef FXX_LOAD_16_BITS
#undef FXX_LOAD_8_BITS
#else
template <class T>
C10_ALWAYS_INLINE Vec<float> widened(const T* from) {
  const auto lanes = array_of<kLanes<float>>([&](int i) { return static_cast<float>(from[i]); });
  return Vec<float>::loadu(lanes.data());
}
#endif

/// The first `count` numbers, and then zeros.
template <class T>
C10_ALWAYS_INLINE Vec<float> widened(const T* from, int64_t count) {
  if (count >= kLanes<float>) return widened(from);
  if constexpr (std::is_same_v<T, float>) return Vec<float>::loadu(from, count);
  std::array<T, kLanes<float>> lanes{};
  std::copy_n(from, count, lanes.data());
  return widened(lanes.data());
}

template <class From, class To>
C10_ALWAYS_INLINE void convert_row(const From* from, int64_t from_step, To* to, int64_t to_step,
                                   int64_t count) {
  if (from_step != 1 || to_step != 1) {
    for (int64_t i = 0; i < count; ++i)
      to[i * to_step] = c10::convert<To>(c10::load(from + (i * from_step)));
  } else if constexpr (std::is_same_v<From, To>) {
    copy_elements(from, to, count);
  } else if constexpr (std::is_same_v<To, float> && c10::is_reduced_floating_point_v<From>) {
    for (int64_t i = 0; i < count; i += kLanes<float>)
      widened(from + i, count - i).store(to + i, std::min(kLanes<float>, count - i));
  } else {
    at::vec::convert(from, to, count);
  }
}

}  // namespace fxx::kernels::CPU_CAPABILITY
