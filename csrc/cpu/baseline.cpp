// The kernels for any processor: 16-byte vectors, which become SSE2 or NEON.
#define DM_VECTOR_BYTES 16
#include "vector.h"

namespace dm {
namespace {

constexpr int kTileVectors = 8;

DM_INLINE Product multiply(Words a, uint32_t b) {
  Product product;
  for (int i = 0; i < kLanes<uint32_t>; ++i) product.high[i] = uint32_t(uint64_t(a[i]) * b >> 32);
  product.low = a * b;
  return product;
}

DM_INLINE Words xor3(Words late, Words a, Words b) { return late ^ a ^ b; }

DM_INLINE Words reorder(Words a) { return a; }

DM_INLINE Floats select(uint32_t bits, int first, Floats a, Floats b) {
  return (splat(bits) & (Words{1, 2, 4, 8} << first)) == 0 ? b : a;
}

DM_INLINE Doubles select(uint32_t bits, int first, Doubles a, Doubles b) {
  const auto dropped = (splat(bits) & (Words{1, 1, 2, 2} << first)) == 0;
  return Doubles(dropped ? Words(b) : Words(a));
}

DM_INLINE uint32_t equal_bits(Words a, Words b) {
  const Words bits = Words(a == b) & Words{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

DM_INLINE Floats look_up(const float* table, Vec<int32_t> i) {
  return Floats{table[i[0]], table[i[1]], table[i[2]], table[i[3]]};
}

DM_INLINE Words widen(Shorts a) { return __builtin_convertvector(a, Words); }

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

}  // namespace
}  // namespace dm

#define DM_KERNELS kBaselineKernels
#include "kernels.h"
