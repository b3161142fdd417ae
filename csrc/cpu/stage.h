// Prepares a batch of messages: for each edge a row of x, a weight and its EdgeMask.
// Every option of the mask ends here, so the loops that read x are the same for all of them.
#pragma once

#include "../mask.h"
#include "prefetch.h"
#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

// One panel of a matrix, whose rows can be read up to a whole number of vectors: where that would
// pass the matrix's end, they come from a padded copy. A null matrix is zeros.
template <class T>
class Padded {
 public:
  Padded(const void* data, int64_t rows, int64_t width, const Panel& panel)
      : data_(static_cast<const T*>(data)),
        width_(data ? width : 0),
        first_(data ? panel.first : 0),
        tail_start_(max<int64_t>(rows * width_ - whole_vectors(panel.columns) + 1, 0)) {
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
    static_assert(sizeof *rows == sizeof(uint64_t));
    const uint64_t first = uint64_t(data_ + first_);
    const uint32_t row_bytes = uint32_t(width_ * sizeof(T));
    Vec<int32_t> highest = {};
    int i = 0;
    for (; i + kLanes<int32_t> <= count; i += kLanes<int32_t>) {
      for (const int at : {i, i + kLanes<uint64_t>}) {
        store_bytes(rows + at, first + multiply_low(load_longs(numbers + at), row_bytes));
      }
      highest = max(highest, load(numbers + i));
    }
    int32_t top = 0;
    for (int lane = 0; lane < kLanes<int32_t>; ++lane) top = max(top, highest[lane]);
    if (top * width_ + first_ >= tail_start_) i = 0;
    for (; i < count; ++i) rows[i] = row(numbers[i]);
    for (; i < wanted; ++i) rows[i] = tail_;
  }

 private:
  static int whole_vectors(int columns) {
    return ceil_div(columns, kLanes<RealOf<T>>) * kLanes<RealOf<T>>;
  }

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
      : ahead(edges_ahead(panel.columns * sizeof(Real))),
        m_(m),
        mask_(m.mask),
        columns_(panel.columns),
        x_(m.x, m.csr.nodes, m.heads * m.head_width, panel),
        winners_(m.mask.winner, m.csr.transposed ? m.csr.nodes : m.csr.rows, m.heads * m.head_width,
                 panel) {
    for (int c = 0; c < panel.columns + kLanes<Real>; ++c) {
      r_[c] = mask_.column(uint32_t(panel.first + c));
    }
    const uint64_t keeps_all = mask_.words(uint64_t{0}, 0);
    const int32_t limit = Mask::limit(int32_t(m.mask.threshold));
    for (int e = 0; e < kBatchEdges; ++e) words_[e] = keeps_all, limit_[e] = limit;
  }

  __attribute__((noinline)) void prepare(const Batch& batch) {
    find_rows(batch);
    if (m_.mask.thresholds) find_thresholds(batch);
    find_weights(batch);
    find_masks(batch);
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
    // As two loads, a and b go straight to all lanes.
    constexpr int kLow = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0 : 4;
    const char* const words = reinterpret_cast<const char*>(words_ + e);
    const uint32_t a = load_bytes<uint32_t>(words + kLow),
                   b = load_bytes<uint32_t>(words + 4 - kLow);
    const auto draw = Vec<int32_t, kLanes<Real>>(a * r + b);
    return __builtin_convertvector(draw, Ints) > limit_[e];
  }

  const int ahead;
  // Each edge's columns of x, up to a multiple of kGroupEdges and `ahead` more. They are
  // Padded, so odd widths need no masked loads.
  alignas(kCacheLine) const T* row[kBatchEdges + kMostAhead];
  // With the scale, but without a weight that differs by head.
  alignas(kCacheLine) Real weight[kBatchEdges] = {};

 private:
  // Requests a later group's share of the arrays that are read in order. The gather crowds out the
  // hardware's own prefetches.
  DM_INLINE void prefetch_slots(const DmCsr& csr, int64_t slot) const {
    if (slot + kGroupEdges > csr.slots) return;
    prefetch<kGroupEdges>(csr.index + slot);
    if (m_.mask.drops) prefetch<kGroupEdges>(csr.id_low + slot);
    if (csr.weight) prefetch<kGroupEdges>(static_cast<const Real*>(csr.weight) + slot);
    if (m_.edge_weight) prefetch<kGroupEdges>(csr.position + slot);
  }

  DM_INLINE void find_rows(const Batch& batch) {
    const int wanted = ceil_div(batch.edges, kGroupEdges) * kGroupEdges + ahead;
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

  // The requests go between the groups' arithmetic, which hides their cost.
  DM_INLINE void find_masks(const Batch& batch) {
    const DmCsr csr = m_.csr;
    const Mask mask = mask_;
    const bool drops = m_.mask.drops;
    // All thresholds above 0 give the same words.
    const int32_t threshold = m_.mask.thresholds ? 1 : int32_t(m_.mask.threshold);
    for (int first = 0; first < batch.edges; first += kGroupEdges) {
      const int64_t slot = int64_t{batch.slot} + first;
      prefetch_slots(csr, slot + 2 * kBatchEdges);
      if (!drops) continue;
      if (!csr.id_high && slot + kGroupEdges <= csr.slots) {
        find_words(mask, csr.id_low + slot, threshold, words_ + first);
        continue;
      }
      for (int e = first, end = min(first + kGroupEdges, batch.edges); e < end; ++e) {
        words_[e] = mask.words(splitmix(mask.key, id_of(csr, batch.slot + e)), threshold);
      }
    }
    if (drops && m_.mask.thresholds) find_limits(batch.edges);
  }

  DM_INLINE void find_limits(int edges) {
    const uint64_t keeps_all = mask_.words(uint64_t{0}, 0);
    for (int e = 0; e < edges; ++e) {
      limit_[e] = Mask::limit(threshold_[e]);
      words_[e] = threshold_[e] ? words_[e] : keeps_all;
    }
  }

  // For a whole group. This is splitmix(), one step for all vectors before the next, since a single
  // vector's steps would wait for each other.
  static DM_INLINE void find_words(Mask mask, const int32_t* id, int32_t threshold,
                                   uint64_t* words) {
    constexpr int kStep = kLanes<uint64_t>, kVectors = kGroupEdges / kStep;
    Longs z[kVectors];
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      z[v] = mask.key + kGamma + multiply(load_longs(id + v * kStep), kGamma);
    }
    DM_UNROLL
    for (Longs& y : z) y = multiply(y ^ y >> 30, kMultiplier0);
    DM_UNROLL
    for (Longs& y : z) y = multiply(y ^ y >> 27, kMultiplier1);
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(words + v * kStep, mask.words(z[v] ^ z[v] >> 31, threshold));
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
  const int columns_;
  const Padded<T> x_;
  const Padded<int32_t> winners_;
  alignas(kCacheLine) uint32_t r_[kPanelColumns + kLanes<float>];
  alignas(kCacheLine) uint64_t words_[kBatchEdges];
  alignas(kCacheLine) int32_t limit_[kBatchEdges], threshold_[kBatchEdges];
  const int32_t* winner_[kBatchEdges];
  int32_t position_[kBatchEdges];
};

}  // namespace
}  // namespace dm
