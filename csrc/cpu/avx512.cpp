// The kernels for AVX-512 F, BW, DQ and VL.
// GCC 12 warns about its own _mm512_undefined_ps(): GCC bug 105593.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define DM_VECTOR_BYTES 64
#include "vector.h"

namespace dm {
namespace {

DM_INLINE Words load_halves(const void* low, const void* high) {
  const __m512i lower = _mm512_castsi256_si512(load_bytes<__m256i>(low));
  return Words(_mm512_inserti64x4(lower, load_bytes<__m256i>(high), 1));
}

template <int kBytes>
DM_INLINE Words load_low(const void* from) {
  if constexpr (kBytes == 16) return Words(_mm512_zextsi128_si512(load_bytes<__m128i>(from)));
  return Words(_mm512_zextsi256_si512(load_bytes<__m256i>(from)));
}

DM_INLINE Floats look_up(const float* table, Vec<int32_t> i) {
  return _mm512_permutexvar_ps(__m512i(i), _mm512_loadu_ps(table));
}

DM_INLINE Words widen(Shorts a) { return Words(_mm512_cvtepu16_epi32(__m256i(a))); }

DM_INLINE Longs load_longs(const int32_t* from) {
  return Longs(_mm512_cvtepi32_epi64(load_bytes<__m256i>(from)));
}

DM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  return Longs(_mm512_mul_epu32(__m512i(a), __m512i(splat(b))));
}

DM_INLINE Longs multiply(Longs a, uint64_t b) { return a * b; }

DM_INLINE Floats from_half(Shorts half) { return _mm512_cvtph_ps(__m256i(half)); }

DM_INLINE Shorts to_half(Floats value) {
  return Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace dm

#define DM_KERNELS kAvx512Kernels
#include "kernels.h"
