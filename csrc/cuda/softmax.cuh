// The arithmetic of attention.
#pragma once

#include <math.h>

#include "strip.cuh"

namespace dm {

// An element of an array [nodes, heads].
template <class Real>
DM_DEVICE Real& of_head(const void* array, int64_t node, int head, const DmMessages& m) {
  return static_cast<Real*>(const_cast<void*>(array))[node * m.heads + head];
}

// The derivative of activate().
template <class Real>
DM_DEVICE Real slope(Real x, const DmSoftmax& softmax) {
  return x > 0 ? Real(1) : Real(softmax.negative_slope);
}

// leaky_relu(x), except that -inf stays -inf, where a slope of 0 would make it NaN.
template <class Real>
DM_DEVICE Real activate(Real x, const DmSoftmax& softmax) {
  return x == -Real(INFINITY) ? x : x * slope(x, softmax);
}

// exp(score - peak), which is 0 rather than NaN while every score so far is -inf.
template <class Real>
DM_DEVICE Real exp_below(Real score, Real peak) {
  return exp(score - (peak == -Real(INFINITY) ? 0 : peak));
}

template <class Real>
DM_DEVICE Real inverse(Real total) {
  return total == 0 ? 0 : 1 / total;
}

}  // namespace dm
