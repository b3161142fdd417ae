// Prepares a batch of messages: one weight for each edge and one keep bit for each element.
// Every option of the mask ends here, so the loops that read x are the same for all of them.
#pragma once

#include "draw.h"
#include "prefetch.h"
#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

constexpr int kWordColumns = 32;
constexpr int kSharedBytes = 8 * kCacheLine;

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

  // With `shares_requests`, prepare() leaves the second half of each wide row to the caller.
  Stage(const DmMessages& m, const Panel& panel, bool shares_requests = false)
      : m_(m),
        panel_(panel),
        width_(m.heads * m.head_width),
        words_(ceil_div(panel.columns, kWordColumns)),
        blocks_(m.mask.per_column ? ceil_div(panel.columns, kBlock) : 1),
        ahead_(panel.columns * sizeof(Real) <= kCacheLine ? kMostAhead : kPrefetchEdges),
        x_(m.x, m.csr.nodes, width_, panel),
        philox_(m.mask, m.mask.per_column ? uint32_t(panel.first / kBlock) : 0, blocks_),
        limit_(Philox::limit(splat(int32_t(m.mask.threshold)))),
        scale_(scale(int32_t(m.mask.threshold))),
        plain_(m.mask.per_column && !m.mask.thresholds && m.mask.threshold < kDraws),
        requested_(!fetches_rows() ? 0
                   : shares_requests && panel.columns * sizeof(T) >= kSharedBytes
                       ? panel.columns / 2
                       : panel.columns),
        lines_(x_.row(0), width_, requested_, fetches_rows() ? blocks_ * Philox::kPauses : 0) {}

  // Whether prepare() requests the rows of x. Otherwise that is left to the loop that reads them.
  bool fetches_rows() const { return m_.mask.drops && m_.mask.per_column; }
  int requested_columns() const { return requested_; }

  // Fills `row`, `weight` and `keep`. Philox is arithmetic and the gather is memory traffic, so
  // rows are requested between its rounds, and the two overlap.
  __attribute__((noinline)) void prepare(const Batch& batch) {
    prepare_rows(batch);
    for (int edge = 0; edge < batch.edges; edge += kDrawEdges) {
      prefetch_slots(batch, edge);
      draw(batch, edge, lines_.request(row + edge + kPrefetchEdges));
    }
    if (m_.mask.winner) keep_winners(batch);
  }

  // The same for messages without a mask, which leaves `keep` unset.
  void prepare_unmasked(const Batch& batch) {
    prepare_rows(batch);
    for (int edge = 0; edge < batch.edges; edge += kDrawEdges) prefetch_slots(batch, edge);
  }

  // Fills `row` and `weight` alone, for a caller that goes on with prefetch_slots() and draw().
  __attribute__((noinline)) void prepare_rows(const Batch& batch) {
    find_rows(batch);
    find_thresholds(batch);
    find_weights(batch);
  }

  // Fills `keep` for the kDrawEdges edges from `edge` on, but ignores the mask's winners.
  // Calls meanwhile() Philox::kPauses times for each block.
  template <class Meanwhile>
  DM_INLINE void draw(const Batch& batch, int edge, Meanwhile meanwhile) {
    constexpr int kWordBlocks = kWordColumns / kBlock;
    const DmCsr& csr = m_.csr;
    if (!m_.mask.drops) {
      for (int w = 0; w < words_; ++w) memset(keep[w] + edge, 0xFF, kDrawEdges * sizeof(uint32_t));
      return;
    }
    Philox::Edges edges[kPhiloxChains];
    Words high_words = {};
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      const int at = edge + i * kLanes<uint32_t>;
      const int64_t slot = min<int64_t>(int64_t{batch.slot} + at, csr.slots);
      const auto read = [&](const int32_t* ids) {
        return load_before(ids + slot, ids + csr.slots);
      };
      const Vec<int32_t> low = read(csr.id_low);
      const Words high = Words(csr.id_high ? read(csr.id_high) : low >> 31);
      const Philox::Limit limit =
          m_.mask.thresholds ? Philox::limit(load(threshold_ + at)) : limit_;
      edges[i] = philox_.start(Words(low), high, limit);
      high_words |= high;
    }
    const bool long_ids = equal_bits(high_words, Words{}) != (1u << kLanes<uint32_t>)-1;
    for (unsigned block = 0, blocks = blocks_; block < blocks; ++block) {
      Words dropped[kPhiloxChains];
      philox_.draw(edges, long_ids, block, dropped, meanwhile);
      uint32_t* words = keep[block / kWordBlocks] + edge;
      const int shift = block % kWordBlocks * kBlock;
      DM_UNROLL
      for (int i = 0; i < kPhiloxChains; ++i, words += kLanes<uint32_t>) {
        store(words, (shift ? load(words) : ~Words{}) ^ dropped[i] << shift);
      }
    }
    if (!plain_) finish_draws(edge);
  }

  // Requests a later batch's share of the arrays that are read in order, as many slots as draw()
  // covers. The gather crowds out the hardware's own prefetches.
  DM_INLINE void prefetch_slots(const Batch& batch, int edge) const {
    const DmCsr& csr = m_.csr;
    const int64_t slot = int64_t{batch.slot} + edge + 2 * kBatchEdges;
    if (slot + kDrawEdges > csr.slots) return;
    prefetch<kDrawEdges>(csr.index + slot);
    if (m_.mask.drops) prefetch<kDrawEdges>(csr.id_low + slot);
    if (csr.weight) prefetch<kDrawEdges>(static_cast<const Real*>(csr.weight) + slot);
    if (m_.edge_weight) prefetch<kDrawEdges>(csr.position + slot);
  }

  // Each edge's columns of x, up to a multiple of kDrawEdges and kMostAhead more. A whole
  // vector can be read at any of the columns, so odd widths need no masked loads.
  alignas(kCacheLine) const T* row[kBatchEdges + kMostAhead];
  // With the scale, but without a weight that differs by head.
  alignas(kCacheLine) Real weight[kBatchEdges] = {};
  // Bit c % 32 of keep[c / 32][e] is for the panel's column c of the batch's edge e.
  alignas(kCacheLine) uint32_t keep[kPanelColumns / kWordColumns][kBatchEdges];

 private:
  DM_INLINE void find_rows(const Batch& batch) {
    const int wanted = ceil_div(batch.edges, kDrawEdges) * kDrawEdges + ahead_;
    const int count = int(min<int64_t>(wanted, m_.csr.slots - batch.slot));
    x_.find_rows(m_.csr.index + batch.slot, count, wanted, row);
  }

  DM_INLINE void find_thresholds(const Batch& batch) {
    const DmMask& mask = m_.mask;
    if (!mask.thresholds) return;
    const int32_t* index = m_.csr.index + batch.slot;
    for (int r = 0; r < batch.run_count; ++r) {
      const Run run = batch.runs[r];
      const int32_t node = node_of(m_.csr, run.row);
      for (int e = run.begin; e < run.end; ++e) {
        threshold_[e] = mask.thresholds[m_.csr.transposed ? node : index[e]];
      }
    }
  }

  static DM_INLINE Real scale(int32_t threshold) {
    return Real(kDraws) / Real(max(kDraws - threshold, 1));
  }

  DM_INLINE void find_weights(const Batch& batch) {
    const int edges = batch.edges;
    const auto fill = [&](auto scale_of) {
      if (const Real* __restrict factor = static_cast<const Real*>(m_.csr.weight)) {
        factor += batch.slot;
        for (int e = 0; e < edges; ++e) weight[e] = scale_of(e) * factor[e];
      } else {
        for (int e = 0; e < edges; ++e) weight[e] = scale_of(e);
      }
    };
    if (m_.mask.thresholds) {
      fill([&](int e) { return scale(threshold_[e]); });
    } else {
      fill([uniform = scale_](int) { return uniform; });
    }
    if (const Real* factor = static_cast<const Real*>(m_.edge_weight); m_.weight_heads == 1) {
      const int32_t* position = m_.csr.position + batch.slot;
      for (int e = 0; factor && e < edges; ++e) weight[e] *= factor[position[e]];
    }
  }

  // Lets column 0 decide for a whole message, and a threshold of 65536 drop everything.
  void finish_draws(int edge) {
    const DmMask& mask = m_.mask;
    for (int e = edge; e < edge + kDrawEdges; e += kLanes<uint32_t>) {
      const Vec<int32_t> threshold =
          mask.thresholds ? load(threshold_ + e) : splat(int32_t(mask.threshold));
      const Words alive = Words(threshold < kDraws), whole = -(load(keep[0] + e) & 1);
      for (int w = 0; w < words_; ++w) {
        store(keep[w] + e, alive & (mask.per_column ? load(keep[w] + e) : whole));
      }
    }
  }

  void keep_winners(const Batch& batch) {
    const DmCsr& csr = m_.csr;
    const int32_t* end = m_.mask.winner + (csr.transposed ? csr.nodes : csr.rows) * width_;
    for (int r = 0; r < batch.run_count; ++r) {
      const Run run = batch.runs[r];
      for (int e = run.begin; e < run.end; ++e) {
        const int32_t target = csr.transposed ? csr.index[batch.slot + e] : run.row;
        const int32_t* winner = m_.mask.winner + target * width_ + panel_.first;
        const Words position = Words(splat(csr.position[batch.slot + e]));
        for (int w = 0; w < words_; ++w) {
          const int columns = min(panel_.columns - w * kWordColumns, kWordColumns);
          uint32_t won = 0;
          for (int c = 0; c < columns; c += kLanes<int32_t>) {
            won |= equal_bits(Words(load_before(winner + w * kWordColumns + c, end)), position)
                   << c;
          }
          keep[w][e] &= won;
        }
      }
    }
  }

  const DmMessages& m_;
  const Panel& panel_;
  const int64_t width_;
  const int words_, blocks_, ahead_;
  const Padded<T> x_;
  const Philox philox_;
  const Philox::Limit limit_;  // this and the scale are for a rate that all edges share
  const Real scale_;
  const bool plain_;  // Philox's bits need no finishing
  const int requested_;
  const RowLines<T> lines_;
  int32_t threshold_[kBatchEdges] = {};
};

}  // namespace
}  // namespace dm
