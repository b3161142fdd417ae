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

constexpr int kTileVectors = 8;
constexpr int kPhiloxChains = 2;

DM_INLINE Product multiply(Words a, uint32_t b) {
  const __m512i factor = __m512i(splat(b));
  const __m512i even = _mm512_mul_epu32(__m512i(a), factor);
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(__m512i(a), 32), factor);
  return {Words(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB)),
          Words(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB))};
}

DM_INLINE Words xor3(Words late, Words a, Words b) { return late ^ a ^ b; }

DM_INLINE Words reorder(Words a) { return a; }

DM_INLINE Floats select(uint32_t bits, int first, Floats a, Floats b) {
  return _mm512_mask_blend_ps(uint16_t(bits >> first), b, a);
}

DM_INLINE Doubles select(uint32_t bits, int first, Doubles a, Doubles b) {
  return _mm512_mask_blend_pd(uint8_t(bits >> first), b, a);
}

DM_INLINE Floats add_kept(const uint32_t& bits, int first, Floats sum, Floats a, Floats b) {
  const auto& half = reinterpret_cast<const char (*)[2]>(&bits)[first / 16];
  uint16_t lanes;
#ifdef __AVX512F__
  asm("kmovw %1, %0" : "=k"(lanes) : "m"(half));  // GCC would go through an integer register
#else
  memcpy(&lanes, half, sizeof lanes);  // under emulation
#endif
  return _mm512_mask3_fmadd_ps(a, b, sum, lanes);
}

DM_INLINE Doubles add_kept(uint32_t bits, int first, Doubles sum, Doubles a, Doubles b) {
  return _mm512_mask3_fmadd_pd(a, b, sum, uint8_t(bits >> first));
}

DM_INLINE Words load_halves(const void* low, const void* high) {
  const __m512i lower = _mm512_castsi256_si512(load_bytes<__m256i>(low));
  return Words(_mm512_inserti64x4(lower, load_bytes<__m256i>(high), 1));
}

template <int kBytes>
DM_INLINE Words load_low(const void* from) {
  if constexpr (kBytes == 16) return Words(_mm512_zextsi128_si512(load_bytes<__m128i>(from)));
  return Words(_mm512_zextsi256_si512(load_bytes<__m256i>(from)));
}

DM_INLINE uint32_t equal_bits(Words a, Words b) {
  return _mm512_cmpeq_epi32_mask(__m512i(a), __m512i(b));
}

DM_INLINE Floats look_up(const float* table, Vec<int32_t> i) {
  return _mm512_permutexvar_ps(__m512i(i), _mm512_loadu_ps(table));
}

DM_INLINE Words widen(Shorts a) { return Words(_mm512_cvtepu16_epi32(__m256i(a))); }

DM_INLINE Floats from_half(Shorts half) { return _mm512_cvtph_ps(__m256i(half)); }

DM_INLINE Shorts to_half(Floats value) {
  return Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace dm

#define DM_KERNELS kAvx512Kernels
#include "kernels.h"
