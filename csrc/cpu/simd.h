// Loads, stores and arithmetic for the four types, on top of an instruction set's operations:
//
//   look_up(table, i)                 table[i], for i below the lane count; may read a whole vector
//   widen, from_half, to_half         conversions of 16-bit lanes
//   load_longs(from)                  int32 to 64-bit lanes, with their sign
//   multiply(a, b)                    64-bit lanes times one number
//   multiply_low(a, b)                the same where both are below 2^32
//   load_low<bytes>(from)             beyond 16-byte vectors: a load of less than a vector
//   load_halves(low, high)            beyond 32-byte vectors: a vector from two places
#pragma once

#include <math.h>

#include <utility>

#include "vector.h"

namespace dm {
namespace {

DM_INLINE Doubles look_up(const double* table, Vec<int64_t> i) {
  Doubles values;
  for (int lane = 0; lane < kLanes<double>; ++lane) values[lane] = table[i[lane]];
  return values;
}

template <class E>
DM_INLINE auto load(const E* from) {
  return load_bytes<Vec<E>>(from);
}
DM_INLINE Floats load(const Half* from) { return from_half(load_bytes<Shorts>(from)); }
DM_INLINE Floats load(const BFloat* from) { return Floats(widen(load_bytes<Shorts>(from)) << 16); }

// A load that reaches into a further cache line waits for it, needed or not. So there are two
// shorter loads, whose other lanes hold anything.

// The lanes of the first kBytes.
template <int kBytes, class T>
DM_INLINE auto load_short(const T* from) {
#if DM_VECTOR_BYTES > 16
  if constexpr (kBytes < DM_VECTOR_BYTES) {
    return Vec<T>(load_low<kBytes>(from));
  } else
#endif
    return load(from);
}

constexpr int kLastLoadBytes = 32;

// The lanes up to `last`. Reads a multiple of kLastLoadBytes, if that is less than a vector.
template <class T>
DM_INLINE auto load_last(const T* from, [[maybe_unused]] int last) {
#if DM_VECTOR_BYTES > 32
  if constexpr (sizeof(T) > 2) {
    return Vec<T>(load_halves(from, from + (last & kLanes<T> / 2)));
  } else
#endif
    return load(from);
}

template <class E, class V>
DM_INLINE void store(E* to, V value) {
  static_assert(sizeof(E) == sizeof(value[0]));
  store_bytes(to, value);
}
DM_INLINE void store(Half* to, Floats value) { store_bytes(to, to_half(value)); }
DM_INLINE void store(BFloat* to, Floats value) {
  const Words bits = Words(value);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_bytes(to, __builtin_convertvector(value == value ? rounded : splat(0x7FC0u), Shorts));
}

template <class T>
__attribute__((noinline, cold, pure)) auto load_padded(const T* from, const T* end) {
  T padded[kLanes<uint16_t>] = {};
  for (int i = 0; i < end - from; ++i) padded[i] = from[i];
  return load(padded);
}

// A whole vector, whose lanes may run into the next row but read as zero from `end` on.
// Only an array's last elements take the slow branch.
template <class T>
DM_INLINE auto load_before(const T* from, const T* end) {
  constexpr int kCount = sizeof(load(from)) / sizeof(load(from)[0]);
  return __builtin_expect(end - from >= kCount, 1) ? load(from) : load_padded(from, end);
}

// Stores the first `count` lanes, or all if there are fewer.
template <class T, class V>
DM_INLINE void store_first(T* to, V value, int64_t count) {
  constexpr int kCount = sizeof(V) / sizeof(value[0]);
  if (count >= kCount) return store(to, value);
  T lanes[kCount];
  store(lanes, value);
  DM_UNROLL
  for (int size = kCount / 2; size > 0; size /= 2) {
    const int64_t done = count & -(2 * size);
    if (count & size) memcpy(to + done, lanes + done, size * sizeof(T));
  }
}

// sum + a * b in the lanes that are kept. The others are left alone, whatever a and b hold.
template <class Lanes, class V>
DM_INLINE V add_kept(Lanes kept, V sum, V a, V b) {
  return kept ? sum + a * b : sum;
}

template <class E>
DM_INLINE Vec<E> lane_numbers() {
  Vec<E> numbers;
  for (int lane = 0; lane < kLanes<E>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Halves the lanes that each of 2 * kHalf vectors takes up, and packs them into the first kHalf.
template <class E, int kHalf, size_t... kLane>
DM_INLINE void fold_pairs(Vec<E>* values, std::index_sequence<kLane...> lanes) {
  constexpr int kCount = kLanes<E>;
  DM_UNROLL
  for (int i = 0; i < kHalf; ++i) {
    const Vec<E> a = values[i], b = values[i + kHalf];
    values[i] = shuffle<E, (kLane & kHalf ? kCount + kLane - kHalf : kLane)...>(a, b) +
                shuffle<E, (kLane & kHalf ? kCount + kLane : kLane + kHalf)...>(a, b);
  }
  if constexpr (kHalf > 1) fold_pairs<E, kHalf / 2>(values, lanes);
}

// Lane i is the sum of the lanes of values[i]. Overwrites the values.
template <class E>
DM_INLINE Vec<E> sum_each(Vec<E> (&values)[kLanes<E>]) {
  fold_pairs<E, kLanes<E> / 2>(values, std::make_index_sequence<kLanes<E>>());
  return values[0];
}

// exp(x) for x <= 0, to about two units in the last place. Keeps NaN, and is 0 below -87.
DM_INLINE Floats exp_negative(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + kRound;
  const Floats power = shifted - kRound;
  const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  for (const float coefficient : kTaylor) series = series * rest + coefficient;
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

DM_INLINE Doubles exp_negative(Doubles x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = exp(x[lane]);
  return x;
}

}  // namespace
}  // namespace dm
