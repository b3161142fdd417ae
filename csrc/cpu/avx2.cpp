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

DM_INLINE Floats from_half(Shorts half) { return _mm256_cvtph_ps(__m128i(half)); }

DM_INLINE Shorts to_half(Floats value) {
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace dm

#define DM_KERNELS kAvx2Kernels
#include "kernels.h"
