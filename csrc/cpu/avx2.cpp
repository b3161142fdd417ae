// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

#define DM_VECTOR_BYTES 32
#include "vector.h"

namespace dm {
namespace {

constexpr int kTileVectors = 8;
constexpr int kPhiloxChains = 2;

// One shuffle collects the high halves, but leaves them in the lane order of reorder().
DM_INLINE Product multiply(Words a, uint32_t b) {
  const __m256i factor = __m256i(splat(b));
  const __m256i even = _mm256_mul_epu32(__m256i(a), factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), factor);
  return {Words(_mm256_shuffle_ps(__m256(even), __m256(odd), 0xDD)),
          Words(_mm256_mullo_epi32(__m256i(a), factor))};
}

// Left to itself, the compiler puts both operations on the path from `late`.
DM_INLINE Words xor3(Words late, Words a, Words b) {
  Words early = a ^ b;
  asm("" : "+x"(early));
  return late ^ early;
}

DM_INLINE Words reorder(Words a) { return Words(_mm256_shuffle_epi32(__m256i(a), 0xD8)); }

// A blend reads only each lane's sign, so one shift makes the mask.
DM_INLINE Floats select(uint32_t bits, int first, Floats a, Floats b) {
  const Words signs = splat(bits) << (Words{31, 30, 29, 28, 27, 26, 25, 24} - uint32_t(first));
  return _mm256_blendv_ps(b, a, __m256(signs));
}

DM_INLINE Doubles select(uint32_t bits, int first, Doubles a, Doubles b) {
  const Words signs = splat(bits) << (Words{31, 31, 30, 30, 29, 29, 28, 28} - uint32_t(first));
  return _mm256_blendv_pd(b, a, __m256d(signs));
}

template <class V>
DM_INLINE V add_kept(uint32_t bits, int first, V sum, V a, V b) {
  return select(bits, first, sum + a * b, sum);
}

template <int kBytes>
DM_INLINE Words load_low(const void* from) {
  return Words(_mm256_zextsi128_si256(load_bytes<__m128i>(from)));
}

DM_INLINE uint32_t equal_bits(Words a, Words b) { return _mm256_movemask_ps(__m256(a == b)); }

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
