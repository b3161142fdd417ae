// The arithmetic of attention, with one head in each lane.
#pragma once

#include "../dropmessage.h"
#include "simd.h"

namespace dm {
namespace {

// Layers have few heads, so these vectors are short for every instruction set.
template <class Real>
struct Scores {
  static constexpr int kHeads = 16 / sizeof(Real);
  using Heads = Vec<Real, kHeads>;
  static constexpr Real kLowest = -Real(INFINITY);

  // The heads from `head` on, in a row of an array [rows, columns]. Later lanes hold anything.
  static DM_INLINE Heads read(const void* array, int64_t rows, int64_t columns, int64_t row,
                              int64_t head) {
    const int64_t at = row * columns + head, left = rows * columns - at;
    const Real* from = static_cast<const Real*>(array) + at;
    if (__builtin_expect(left >= kHeads, 1)) return load_bytes<Heads>(from);
    Heads last = {};
    for (int i = 0; i < left; ++i) last[i] = from[i];
    return last;
  }

  // The derivative of activate().
  DM_INLINE Heads slope(Heads x) const {
    return x > 0 ? Real(1) - Heads{} : negative_slope - Heads{};
  }

  // leaky_relu(x), except that -inf stays -inf, where a slope of 0 would make it NaN.
  DM_INLINE Heads activate(Heads x) const { return x == kLowest ? x : x * slope(x); }

  // score - peak, which is -inf rather than NaN while every score so far is -inf.
  template <class V>
  static DM_INLINE V below(V score, V peak) {
    return score - (peak == kLowest ? V{} : peak);
  }

  template <class V>
  static DM_INLINE V inverse(V total) {
    return total == 0 ? V{} : 1 / total;
  }

  // Exponentiates in place, in whole vectors: `values` needs room for one more.
  static DM_INLINE void exponentiate(Heads* values, int count) {
    constexpr int kStep = kLanes<Real> / kHeads;
    store_bytes(values + count, Vec<Real>{});
    for (int i = 0; i < count; i += kStep) {
      store_bytes(values + i, exp_negative(load_bytes<Vec<Real>>(values + i)));
    }
  }

  const Real negative_slope;
};

}  // namespace
}  // namespace dm
