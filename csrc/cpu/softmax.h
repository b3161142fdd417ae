// The arithmetic of attention, with one head in each lane.
#pragma once

#include "../dropmessage.h"
#include "simd.h"

namespace dm {
namespace {

template <class Real>
class Scores {
 public:
  using V = Vec<Real>;

  Scores(const DmMessages& m, const DmSoftmax& softmax) : m_(m), softmax_(softmax) {}

  // A vector of heads from an array [targets, heads].
  DM_INLINE V of_target(const void* array, int32_t target, int64_t head) const {
    return read(array, m_.csr.rows, target, head);
  }

  DM_INLINE V of_source(int32_t source, int64_t head) const {
    return read(softmax_.score_src, m_.csr.nodes, source, head);
  }

  // The derivative of activate().
  DM_INLINE V slope(V x) const {
    return x > 0 ? splat(Real(1)) : splat(Real(softmax_.negative_slope));
  }

  // leaky_relu(x), except that -inf stays -inf, where a slope of 0 would make it NaN.
  DM_INLINE V activate(V x) const { return x == -Real(INFINITY) ? x : x * slope(x); }

  // exp(score - peak), which is 0 rather than NaN while every score so far is -inf.
  static DM_INLINE V exp_below(V score, V peak) {
    return exp_negative(score - (peak == -Real(INFINITY) ? V{} : peak));
  }

  static DM_INLINE V inverse(V total) { return total == 0 ? V{} : 1 / total; }

 private:
  DM_INLINE V read(const void* array, int64_t rows, int32_t row, int64_t head) const {
    const Real* values = static_cast<const Real*>(array);
    return load_before(values + row * m_.heads + head, values + rows * m_.heads);
  }

  const DmMessages& m_;
  const DmSoftmax& softmax_;
};

}  // namespace
}  // namespace dm
