// Prepares a batch of messages: one weight for each edge and one keep bit for each element.
// Every option of the mask ends here, so the loops that read x are the same for all of them.
#pragma once

#include "../philox.h"
#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

constexpr int kCacheLine = 64;
constexpr int kWordColumns = 32;
constexpr int kPrefetchEdges = 16;

template <class T>
class Stage {
 public:
  using Real = RealOf<T>;

  Stage(const DmMessages& m, const Panel& panel)
      : m_(m),
        panel_(panel),
        width_(m.heads * m.head_width),
        last_(ceil_div(panel.columns, kLanes<Real>) * kLanes<Real> - 1),
        shares_(kLineBlocks * (last_ / kLineColumns + (width_ % kLineColumns != 0))),
        words_(ceil_div(panel.columns, kWordColumns)),
        tail_start_(max<int64_t>(m.csr.nodes * width_ - panel.columns - kLanes<Real>, 0)) {
    const int64_t tail = m.csr.nodes * width_ - tail_start_;
    if (tail) memcpy(tail_, static_cast<const T*>(m.x) + tail_start_, tail * sizeof(T));
    memset(tail_ + tail, 0, kLanes<Real> * sizeof(T));
    const uint64_t seed = m.mask.seed_at ? *m.mask.seed_at : m.mask.seed;
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      keys_[round][0] = splat(uint32_t(seed) + round * kPhiloxKeyStep0);
      keys_[round][1] = splat(uint32_t(seed >> 32) + round * kPhiloxKeyStep1);
    }
  }

  void prepare(const Batch& batch) {
    find_rows(batch);
    find_thresholds(batch);
    find_weights(batch);
    if (m_.mask.drops) {
      draw(batch);
    } else {
      for (int w = 0; w < words_; ++w) memset(keep[w], 0xFF, batch.edges * sizeof(uint32_t));
    }
    if (m_.mask.winner) keep_winners(batch);
  }

  static constexpr int kLineColumns = kCacheLine / sizeof(T);
  static constexpr int kLineBlocks = kLineColumns / kBlock;

  // Each edge's columns of x, and those of the edges after the batch, to prefetch. A whole vector
  // can be read at any of the columns, so odd widths need no masked loads.
  const T* row[kBatchEdges + kPrefetchEdges];
  Real weight[kBatchEdges];  // with the scale, but without a weight that differs by head
  // Bit c % 32 of keep[c / 32][e] is for the panel's column c of the batch's edge e.
  alignas(kCacheLine) uint32_t keep[kPanelColumns / kWordColumns][kBatchEdges];

 private:
  void find_rows(const Batch& batch) {
    const int wanted = ceil_div(batch.edges, kDrawEdges) * kDrawEdges + kPrefetchEdges;
    const int count = int(min<int64_t>(wanted, m_.csr.slots - batch.slot));
    const int32_t* index = m_.csr.index + batch.slot;
    const T* x = static_cast<const T*>(m_.x);
    const int64_t first = panel_.first, tail_start = tail_start_;
    const uint32_t width = uint32_t(width_);
    for (int e = 0; e < count; ++e) {
      const int64_t at = uint64_t{uint32_t(index[e])} * width + first;
      row[e] = at < tail_start ? x + at : tail_ + (at - tail_start);
    }
    for (int e = count; e < wanted; ++e) row[e] = tail_;
  }

  void find_thresholds(const Batch& batch) {
    const DmMask& mask = m_.mask;
    if (!mask.thresholds) return;
    const int32_t* index = m_.csr.index + batch.slot;
    for (int r = 0; r < batch.run_count; ++r) {
      const Run run = batch.runs[r];
      for (int e = run.begin; e < run.end; ++e) {
        threshold_[e] = mask.thresholds[m_.csr.transposed ? run.row : index[e]];
      }
    }
  }

  static DM_INLINE Real scale(int32_t threshold) {
    return Real(kDraws) / Real(max(kDraws - threshold, 1));
  }

  void find_weights(const Batch& batch) {
    const int edges = batch.edges;
    if (m_.mask.thresholds) {
      for (int e = 0; e < edges; ++e) weight[e] = scale(threshold_[e]);
    } else {
      const Real uniform = scale(int32_t(m_.mask.threshold));
      for (int e = 0; e < edges; ++e) weight[e] = uniform;
    }
    if (const Real* factor = static_cast<const Real*>(m_.csr.weight)) {
      for (int e = 0; e < edges; ++e) weight[e] *= factor[batch.slot + e];
    }
    if (const Real* factor = static_cast<const Real*>(m_.edge_weight); m_.weight_heads == 1) {
      const int32_t* position = m_.csr.position + batch.slot;
      for (int e = 0; factor && e < edges; ++e) weight[e] *= factor[position[e]];
    }
  }

  // What a vector of edges contributes to each of its Philox calls.
  struct Lanes {
    Words id_low, id_high;
    Words threshold;  // in both halves of each lane, and at most 65535
    Words alive;      // zero where the threshold was 65536
  };

  DM_INLINE Lanes read_lanes(const Batch& batch, int edge) const {
    const DmMask& mask = m_.mask;
    const int64_t slot = min<int64_t>(int64_t{batch.slot} + edge, m_.csr.slots);
    const auto read = [&](const int32_t* ids) {
      return load_before(ids + slot, ids + m_.csr.slots);
    };
    const Vec<int32_t> low = read(m_.csr.id_low);
    const Vec<int32_t> high = m_.csr.id_high ? read(m_.csr.id_high) : low >> 31;
    const Vec<int32_t> threshold =
        mask.thresholds ? load(threshold_ + edge) : splat(int32_t(mask.threshold));
    const Words capped = Words(min(threshold, splat(kDraws - 1)));
    return {Words(low), Words(high), capped | capped << 16, Words(threshold < kDraws)};
  }

  // One Philox call for each lane. Leaves the keep bits of the block in each lane's low byte.
  DM_INLINE void draw_block(const Lanes (&lanes)[kPhiloxChains], uint32_t block,
                            Words (&bits)[kPhiloxChains]) const {
    // Words 1 and 3 stay reordered against words 0 and 2, to meet multiply()'s high halves.
    Words c[kPhiloxChains][4];
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      c[i][0] = lanes[i].id_low;
      c[i][1] = reorder(lanes[i].id_high);
      c[i][2] = splat(block);
      c[i][3] = splat(uint32_t(m_.mask.step));
    }
    DM_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round) {
      DM_UNROLL
      for (int i = 0; i < kPhiloxChains; ++i) {
        const Product p0 = multiply(c[i][0], kPhiloxMultiplier0);
        const Product p1 = multiply(c[i][2], kPhiloxMultiplier1);
        c[i][0] = xor3(p1.high, c[i][1], keys_[round][0]);
        c[i][1] = p1.low;
        c[i][2] = xor3(p0.high, c[i][3], keys_[round][1]);
        c[i][3] = p0.low;
      }
    }
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      Words pairs = {};  // even columns in the low half, odd ones in the high half
      DM_UNROLL
      for (int k = 0; k < 4; ++k) {
        const auto draws = Vec<uint16_t>(k % 2 ? reorder(c[i][k]) : c[i][k]);
        pairs |= Words(draws >= Vec<uint16_t>(lanes[i].threshold)) & 0x00020001u << 2 * k;
      }
      bits[i] = (pairs | pairs >> 16) & 0xFF;
    }
  }

  // Requests as many of the rows' later cache lines as one block's Philox calls cover.
  DM_INLINE void prefetch_share(int edge, int block) const {
    constexpr int kRows = kDrawEdges / kLineBlocks;
    const int column = min((block / kLineBlocks + 1) * kLineColumns, last_);
    const T* const* rows = row + edge + block % kLineBlocks * kRows;
    DM_UNROLL
    for (int e = 0; e < kRows; ++e) __builtin_prefetch(rows[e] + column);
  }

  // The gather crowds out the hardware's prefetches of the arrays that are read in order.
  DM_INLINE void prefetch_streams(int64_t slot) const {
    if (slot + kDrawEdges > m_.csr.slots) return;
    const Real* weights = static_cast<const Real*>(m_.csr.weight);
    DM_UNROLL
    for (int e = 0; e < kDrawEdges; e += kCacheLine / sizeof(Real)) {
      __builtin_prefetch(m_.csr.index + slot + e);
      __builtin_prefetch(m_.csr.id_low + slot + e);
      if (weights) __builtin_prefetch(weights + slot + e);
    }
  }

  // Fills `keep`. Philox is arithmetic and the gather is memory traffic, so the rows of x are
  // requested from here, a few with each call, and the two overlap.
  __attribute__((noinline)) void draw(const Batch& batch) {
    constexpr int kWordBlocks = kWordColumns / kBlock;
    const bool per_column = m_.mask.per_column;
    const int blocks = per_column ? ceil_div(panel_.columns, kBlock) : 1;
    const uint32_t first_block = per_column ? uint32_t(panel_.first / kBlock) : 0;

    for (int edge = 0; edge < batch.edges; edge += kDrawEdges) {
      Lanes lanes[kPhiloxChains];
      DM_UNROLL
      for (int i = 0; i < kPhiloxChains; ++i) {
        lanes[i] = read_lanes(batch, edge + i * kLanes<uint32_t>);
      }
      // First one line of every row, in a burst, so that their page-table walks overlap.
      DM_UNROLL
      for (int e = 0; e < kDrawEdges; ++e) __builtin_prefetch(row[edge + e]);
      for (int share = blocks; per_column && share < shares_; ++share) prefetch_share(edge, share);
      prefetch_streams(int64_t{batch.slot} + edge + kBatchEdges);
      for (int block = 0; block < blocks; ++block) {
        if (block < shares_) prefetch_share(edge, block);
        Words bits[kPhiloxChains];
        draw_block(lanes, first_block + block, bits);
        DM_UNROLL
        for (int i = 0; i < kPhiloxChains; ++i) {
          const int at = edge + i * kLanes<uint32_t>;
          bits[i] &= lanes[i].alive;
          if (per_column) {
            uint32_t* word = keep[block / kWordBlocks] + at;
            const int shift = block % kWordBlocks * kBlock;
            store(word, shift ? load(word) | bits[i] << shift : bits[i]);
          } else {
            for (int w = 0; w < words_; ++w) store(keep[w] + at, -(bits[i] & 1));
          }
        }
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
  const int last_;    // the last column that a vector load touches
  const int shares_;  // of prefetches; rows that do not start on a cache line may touch one more
  const int words_;
  const int64_t tail_start_;
  T tail_[kPanelColumns + 2 * kLanes<Real>];  // a padded copy of x from tail_start_ on
  Words keys_[kPhiloxRounds][2];
  int32_t threshold_[kBatchEdges] = {};
};

}  // namespace
}  // namespace dm
