// Prepares a batch of messages: for each edge a row of x, a weight and its EdgeMask.
// Every option of the mask ends here, so the loops that read x are the same for all of them.
#pragma once

#include "../mask.h"
#include "prefetch.h"
#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

// One panel of a matrix, where a whole vector can be read at any column: its last rows are read
// from a padded copy. A null matrix is zeros.
template <class T>
class Padded {
 public:
  Padded(const void* data, int64_t rows, int64_t width, const Panel& panel)
      : data_(static_cast<const T*>(data)),
        width_(data ? width : 0),
        first_(data ? panel.first : 0),
        tail_start_(max<int64_t>(rows * width_ - panel.columns - kLanes<RealOf<T>>, 0)) {
    const int64_t tail = rows * width_ - tail_start_;
    memset(tail_, 0, sizeof tail_);
    if (tail) memcpy(tail_, data_ + tail_start_, tail * sizeof(T));
  }

  DM_INLINE const T* row(int64_t number) const {
    const int64_t at = number * width_ + first_;
    return at < tail_start_ ? data_ + at : tail_ + (at - tail_start_);
  }

  // rows[i] = row(numbers[i]) for `count` numbers, then any readable row up to `wanted`.
  DM_INLINE void find_rows(const int32_t* numbers, int count, int wanted, const T** rows) const {
    const T* first = data_ + first_;
    const uint32_t width = uint32_t(width_);
    int32_t highest = 0;
    for (int i = 0; i < count; ++i) {
      rows[i] = first + uint64_t{uint32_t(numbers[i])} * width;
      highest = max(highest, numbers[i]);
    }
    if (highest * width_ + first_ >= tail_start_) {
      for (int i = 0; i < count; ++i) rows[i] = row(numbers[i]);
    }
    for (int i = count; i < wanted; ++i) rows[i] = tail_;
  }

 private:
  const T* const data_;
  const int64_t width_, first_, tail_start_;
  T tail_[kPanelColumns + 2 * kLanes<RealOf<T>>];
};

template <class T>
class Stage {
 public:
  using Real = RealOf<T>;
  using Ints = Vec<IntOf<T>>;
  using Columns = Vec<uint32_t, kLanes<Real>>;  // the mask's r for a vector of columns

  Stage(const DmMessages& m, const Panel& panel)
      : m_(m),
        mask_(m.mask),
        columns_(panel.columns),
        ahead_(panel.columns * sizeof(Real) <= kCacheLine ? kMostAhead : kPrefetchEdges),
        x_(m.x, m.csr.nodes, m.heads * m.head_width, panel),
        winners_(m.mask.winner, m.csr.transposed ? m.csr.nodes : m.csr.rows, m.heads * m.head_width,
                 panel) {
    for (int c = 0; c < panel.columns + kLanes<Real>; ++c) {
      r_[c] = mask_.column(uint32_t(panel.first + c));
    }
    for (int e = 0; e < kBatchEdges; ++e) set(e, EdgeMask::all());
  }

  __attribute__((noinline)) void prepare(const Batch& batch) {
    prefetch_slots(batch);
    find_rows(batch);
    if (m_.mask.thresholds) find_thresholds(batch);
    find_weights(batch);
    if (m_.mask.drops) find_masks(batch);
    if (m_.mask.winner) find_winners(batch);
  }

  // These take any column of the panel, and give a vector from there on.
  DM_INLINE Columns columns(int column) const { return load_bytes<Columns>(r_ + column); }

  // The lanes in which an edge is its target's winner.
  DM_INLINE Ints won(int64_t e, int column) const {
    const auto winner = load_bytes<Vec<int32_t, kLanes<Real>>>(winner_[e] + column);
    return __builtin_convertvector(winner, Ints) == position_[e];
  }

  // EdgeMask::keeps in each lane.
  DM_INLINE Ints kept(int64_t e, Columns r) const {
    const auto draw = Vec<int32_t, kLanes<Real>>(a_[e] * r + b_[e]);
    return __builtin_convertvector(draw, Ints) > limit_[e];
  }

  // Each edge's columns of x, up to a multiple of kGroupEdges and kMostAhead more. A whole
  // vector can be read at any of the columns, so odd widths need no masked loads.
  alignas(kCacheLine) const T* row[kBatchEdges + kMostAhead];
  // With the scale, but without a weight that differs by head.
  alignas(kCacheLine) Real weight[kBatchEdges] = {};

 private:
  // Requests a later batch's share of the arrays that are read in order. The gather crowds out the
  // hardware's own prefetches.
  DM_INLINE void prefetch_slots(const Batch& batch) const {
    const DmCsr& csr = m_.csr;
    const int64_t first = int64_t{batch.slot} + 2 * kBatchEdges;
    const int64_t end = min(first + batch.edges, csr.slots - kGroupEdges);
    for (int64_t slot = first; slot < end; slot += kGroupEdges) {
      prefetch<kGroupEdges>(csr.index + slot);
      if (m_.mask.drops) prefetch<kGroupEdges>(csr.id_low + slot);
      if (csr.weight) prefetch<kGroupEdges>(static_cast<const Real*>(csr.weight) + slot);
      if (m_.edge_weight) prefetch<kGroupEdges>(csr.position + slot);
    }
  }

  DM_INLINE void find_rows(const Batch& batch) {
    const int wanted = ceil_div(batch.edges, kGroupEdges) * kGroupEdges + ahead_;
    const int count = int(min<int64_t>(wanted, m_.csr.slots - batch.slot));
    x_.find_rows(m_.csr.index + batch.slot, count, wanted, row);
  }

  DM_INLINE void find_thresholds(const Batch& batch) {
    const DmMask& mask = m_.mask;
    const int32_t* index = m_.csr.index + batch.slot;
    for (int r = 0; r < batch.run_count; ++r) {
      const Run run = batch.runs[r];
      const int32_t node = node_of(m_.csr, run.row);
      for (int e = run.begin; e < run.end; ++e) {
        threshold_[e] = mask.thresholds[m_.csr.transposed ? node : index[e]];
      }
    }
  }

  DM_INLINE void find_weights(const Batch& batch) {
    const int edges = batch.edges;
    const auto fill = [&](auto scale) {
      if (const Real* __restrict factor = static_cast<const Real*>(m_.csr.weight)) {
        factor += batch.slot;
        for (int e = 0; e < edges; ++e) weight[e] = scale(e) * factor[e];
      } else {
        for (int e = 0; e < edges; ++e) weight[e] = scale(e);
      }
    };
    if (m_.mask.thresholds) {
      fill([&](int e) { return scale_of<Real>(threshold_[e]); });
    } else {
      fill([uniform = scale_of<Real>(int32_t(m_.mask.threshold))](int) { return uniform; });
    }
    if (const Real* factor = static_cast<const Real*>(m_.edge_weight); m_.weight_heads == 1) {
      const int32_t* position = m_.csr.position + batch.slot;
      for (int e = 0; factor && e < edges; ++e) weight[e] *= factor[position[e]];
    }
  }

  DM_INLINE void set(int e, EdgeMask edge) {
    a_[e] = edge.a, b_[e] = edge.b, limit_[e] = edge.limit;
  }

  // The usual case has a loop of its own, which the compiler vectorises.
  DM_INLINE void find_masks(const Batch& batch) {
    const Mask mask = mask_;
    const int edges = batch.edges;
    const int32_t uniform = int32_t(m_.mask.threshold);
    if (!m_.mask.thresholds && !m_.csr.id_high) {
      const int32_t* __restrict id = m_.csr.id_low + batch.slot;
      for (int e = 0; e < edges; ++e) set(e, mask.edge(id[e], uniform));
      return;
    }
    for (int e = 0; e < edges; ++e) {
      set(e,
          mask.edge(id_of(m_.csr, batch.slot + e), m_.mask.thresholds ? threshold_[e] : uniform));
    }
  }

  // Like `row`, it fills whole groups.
  void find_winners(const Batch& batch) {
    const DmCsr& csr = m_.csr;
    const RunNumbers run_of(batch);
    for (int e = 0; e < ceil_div(batch.edges, kGroupEdges) * kGroupEdges; ++e) {
      const int edge = min(e, batch.edges - 1), slot = batch.slot + edge;
      winner_[e] = winners_.row(csr.transposed ? csr.index[slot] : batch.runs[run_of[edge]].row);
      position_[e] = csr.position[slot];
      prefetch_row(winner_[e], columns_);
    }
  }

  const DmMessages& m_;
  const Mask mask_;
  const int columns_, ahead_;
  const Padded<T> x_;
  const Padded<int32_t> winners_;
  alignas(kCacheLine) uint32_t r_[kPanelColumns + kLanes<float>];
  alignas(kCacheLine) uint32_t a_[kBatchEdges], b_[kBatchEdges];
  alignas(kCacheLine) int32_t limit_[kBatchEdges], threshold_[kBatchEdges];
  const int32_t* winner_[kBatchEdges];
  int32_t position_[kBatchEdges];
};

}  // namespace
}  // namespace dm
