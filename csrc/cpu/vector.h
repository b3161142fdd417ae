// Vector types on the compiler's vector extensions. An instruction set's source file defines
// DM_VECTOR_BYTES, includes this, and adds the few operations that the extensions lack.
//
// Everything here and in the kernels has internal linkage. Otherwise the linker could hand the
// AVX-512 copy of an inline function to the baseline.
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define DM_ALWAYS __attribute__((always_inline))
#else
#define DM_ALWAYS  // it would only slow the compiler down
#endif
#define DM_INLINE inline DM_ALWAYS
#define DM_UNROLL _Pragma("GCC unroll 16")

namespace dm {
namespace {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class T>
struct Traits {
  using Real = float;   // what sums run in
  using Int = int32_t;  // as wide as Real
};
template <>
struct Traits<double> {
  using Real = double;
  using Int = int64_t;
};
template <class T>
using RealOf = typename Traits<T>::Real;
template <class T>
using IntOf = typename Traits<T>::Int;

template <class E, int kCount>
struct VectorOf {
  typedef E Type __attribute__((vector_size(kCount * sizeof(E))));
};
template <class E>
constexpr int kLanes = DM_VECTOR_BYTES / sizeof(E);
template <class E, int kCount = kLanes<E>>
using Vec = typename VectorOf<E, kCount>::Type;

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;
using Longs = Vec<uint64_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;  // one for each float

template <class V>
DM_INLINE V load_bytes(const void* from) {
  V value;
  memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
DM_INLINE void store_bytes(void* to, V value) {
  memcpy(to, &value, sizeof(V));
}

// Hides where a pointer came from. GCC otherwise keeps each offset from it in a register.
template <class E>
DM_INLINE E* opaque(E* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class E>
DM_INLINE Vec<E> splat(E value) {
  return value - Vec<E>{};  // unlike adding zero, this is exact for -0, so it folds away
}

// Picks lanes of a, then b.
template <class E, int... kLane>
DM_INLINE Vec<E> shuffle(Vec<E> a, Vec<E> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Vec<IntOf<E>>{kLane...});
#endif
}

template <class V>
DM_INLINE constexpr V min(V a, V b) {
  return b < a ? b : a;
}

template <class V>
DM_INLINE constexpr V max(V a, V b) {
  return a < b ? b : a;
}

template <class I>
constexpr I ceil_div(I a, int64_t b) {
  return I((a + b - 1) / b);
}

}  // namespace
}  // namespace dm
