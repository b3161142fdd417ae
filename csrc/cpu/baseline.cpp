// The kernels for any processor, on 16-byte vectors. SSE2 and NEON have their own instructions
// where the compiler does not find them.
#if defined(__aarch64__) && defined(__ARM_NEON)
#define DM_NEON
#include <arm_neon.h>
#elif defined(__SSE2__)
#define DM_SSE2
#include <emmintrin.h>
#endif

#define DM_VECTOR_BYTES 16
#include "vector.h"

namespace dm {
namespace {

DM_INLINE Floats look_up(const float* table, Vec<int32_t> i) {
#ifdef DM_NEON
  const uint8x16_t bytes = uint8x16_t(i * 0x04040404 + 0x03020100);
  return Floats(vqtbl1q_u8(load_bytes<uint8x16_t>(table), bytes));
#else
  return Floats{table[i[0]], table[i[1]], table[i[2]], table[i[3]]};
#endif
}

DM_INLINE Words widen(Shorts a) {
#if defined(DM_NEON)
  return Words(vmovl_u16(uint16x4_t(a)));
#elif defined(DM_SSE2)
  return Words(_mm_unpacklo_epi16(__m128i{int64_t(a), 0}, __m128i{}));
#else
  return __builtin_convertvector(a, Words);
#endif
}

DM_INLINE Longs load_longs(const int32_t* from) {
  return Longs{uint64_t(from[0]), uint64_t(from[1])};
}

DM_INLINE Longs multiply_low(Longs a, uint32_t b) { return Longs{a[0] * b, a[1] * b}; }

DM_INLINE Longs multiply(Longs a, uint64_t b) { return a * b; }

#ifdef DM_NEON
DM_INLINE Floats from_half(Shorts half) { return Floats(vcvt_f32_f16(float16x4_t(half))); }

DM_INLINE Shorts to_half(Floats value) { return Shorts(vcvt_f16_f32(float32x4_t(value))); }
#else
DM_INLINE Floats from_half(Shorts half) {
  const Words bits = widen(half);
  const Words magnitude = (bits & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);  // rebiases, subnormals included
  const Words special = magnitude | 0x7F800000;
  return Floats((magnitude >= 0x7C00u << 13 ? special : finite) | (bits & 0x8000) << 16);
}

DM_INLINE Shorts to_half(Floats value) {
  const Words magnitude = Words(value) & 0x7FFFFFFF;
  // Next to 0.5 a float's spacing is a subnormal half's, so the addition does the rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  const Words normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Words half = magnitude < 113u << 23 ? subnormal : min(normal, splat(0x7C00u));
  half = magnitude > 0x7F800000 ? splat(0x7E00u) : half;
  return __builtin_convertvector(half | (Words(value) >> 16 & 0x8000), Shorts);
}
#endif

}  // namespace
}  // namespace dm

#define DM_KERNELS kBaselineKernels
#include "kernels.h"
