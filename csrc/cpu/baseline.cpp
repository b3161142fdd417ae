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

constexpr int kTileVectors = 8;
#ifdef DM_NEON
constexpr int kPhiloxChains = 4;  // it has 32 registers
#else
constexpr int kPhiloxChains = 2;
#endif

DM_INLINE Product multiply(Words a, uint32_t b) {
#if defined(DM_NEON)
  const uint32x4_t first = uint32x4_t(vmull_n_u32(vget_low_u32(uint32x4_t(a)), b));
  const uint32x4_t second = uint32x4_t(vmull_high_n_u32(uint32x4_t(a), b));
  return {Words(vuzp2q_u32(first, second)), Words(vuzp1q_u32(first, second))};
#elif defined(DM_SSE2)
  const __m128i factor = __m128i(splat(b));
  const __m128 first = __m128(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0x50), factor));
  const __m128 second = __m128(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0xFA), factor));
  return {Words(_mm_shuffle_ps(first, second, 0xDD)), Words(_mm_shuffle_ps(first, second, 0x88))};
#else
  using Long = Vec<uint64_t, kLanes<uint32_t> >;
  return {__builtin_convertvector(__builtin_convertvector(a, Long) * b >> 32, Words), a * b};
#endif
}

DM_INLINE Words xor3(Words late, Words a, Words b) { return late ^ (a ^ b); }

DM_INLINE Words reorder(Words a) { return a; }

// All ones in the lanes whose bit is set.
template <class V>
DM_INLINE Words spread(uint32_t bits, int first) {
  constexpr bool kDouble = sizeof(V{}[0]) == 8;
#ifdef DM_SSE2  // it takes three instructions to test a bit in each lane
  constexpr uint32_t O = 0, X = ~O;
  static constexpr Words kLanesOf[] = {{O, O, O, O}, {X, O, O, O}, {O, X, O, O}, {X, X, O, O},
                                       {O, O, X, O}, {X, O, X, O}, {O, X, X, O}, {X, X, X, O},
                                       {O, O, O, X}, {X, O, O, X}, {O, X, O, X}, {X, X, O, X},
                                       {O, O, X, X}, {X, O, X, X}, {O, X, X, X}, {X, X, X, X}};
  if (!kDouble) return kLanesOf[bits >> first & 15];
#endif
  return Words((splat(bits) & (kDouble ? Words{1, 1, 2, 2} : Words{1, 2, 4, 8}) << first) != 0);
}

template <class V>
DM_INLINE V select(uint32_t bits, int first, V a, V b) {
  const Words lanes = spread<V>(bits, first);
  return V((Words(a) & lanes) | (Words(b) & ~lanes));
}

template <class V>
DM_INLINE V add_kept(uint32_t bits, int first, V sum, V a, V b) {
  return sum + select(bits, first, a * b, V{});
}

DM_INLINE uint32_t equal_bits(Words a, Words b) {
  [[maybe_unused]] const Words bits = Words(a == b) & Words{1, 2, 4, 8};
#if defined(DM_NEON)
  return vaddvq_u32(uint32x4_t(bits));
#elif defined(DM_SSE2)
  return _mm_movemask_ps(__m128(a == b));
#else
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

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
