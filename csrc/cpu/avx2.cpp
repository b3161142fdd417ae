// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

#define DM_VECTOR_BYTES 32
#include "vector.h"

namespace dm {
namespace {

template <int kBytes>
DM_INLINE Words load_low(const void* from) {
  return Words(_mm256_zextsi128_si256(load_bytes<__m128i>(from)));
}

DM_INLINE Floats look_up(const float* table, Vec<int32_t> i) {
  return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(i));
}

DM_INLINE Words widen(Shorts a) { return Words(_mm256_cvtepu16_epi32(__m128i(a))); }

DM_INLINE Longs load_longs(const int32_t* from) {
  return Longs(_mm256_cvtepi32_epi64(load_bytes<__m128i>(from)));
}

DM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  return Longs(_mm256_mul_epu32(__m256i(a), __m256i(splat(b))));
}

// Both products of a low and a high half come from one instruction, where compilers take two.
DM_INLINE Longs multiply(Longs a, uint64_t b) {
  const Longs crossed = Longs(Words(a) * Words(splat(b << 32 | b >> 32)));
  return multiply_low(a, uint32_t(b)) + (crossed << 32) + (crossed & ~uint64_t{UINT32_MAX});
}

DM_INLINE Floats from_half(Shorts half) { return _mm256_cvtph_ps(__m128i(half)); }

DM_INLINE Shorts to_half(Floats value) {
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace dm

#define DM_KERNELS kAvx2Kernels
#include "kernels.h"
