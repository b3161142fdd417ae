// The masked dot products of a staged batch's rows of x with their rows of y, for each head.
//
// A vector's worth of edges is taken at once, each with a sum of its own. Adding up the lanes of
// all those sums together takes three instructions for each, and no loop depends on a row's length.
#pragma once

#include "stage.h"

namespace dm {
namespace {

template <class T>
class HeadDots {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;
  static constexpr int kEdges = kLanes<Real>;

  HeadDots(const DmMessages& m, const void* y, const Panel& panel)
      : panel_(panel), selects_(m.mask.winner), y_(y, m.csr.rows, m.heads * m.head_width, panel) {
    for (int h = 0, count = 0; h < panel.heads; ++h) {
      const int end = panel.head_start(h + 1);
      for (int c = panel.head_start(h); c < end; c += kLanes<Real>) {
        const int column = max(min(c, panel.columns - kLanes<Real>), 0);  // to stay within the row
        strips_[count++] = {column, c - column, end - column};
      }
      head_end_[h] = count;
    }
  }

  // Calls take(edge, head, dot) for each edge of the batch and each head of the panel.
  // The dots are without the stage's weights. With kFetches, it requests later rows of x.
  template <bool kFetches, class Take>
  DM_INLINE void find(const Batch& batch, const RunNumbers& run_of, const Stage<T>& stage,
                      Take take) const {
    for (int r = 0; r < batch.run_count; ++r) {
      prefetch_row(y_.row(batch.runs[r].row), panel_.columns);
    }
    for (int first = 0; first < batch.edges; first += kEdges) {
      const int count = min(batch.edges - first, kEdges);
      const T* y[kEdges];
      for (int i = 0; i < kEdges; ++i)
        y[i] = y_.row(batch.runs[run_of[first + min(i, count - 1)]].row);
      for (int i = 0; kFetches && i < kEdges; ++i) {
        prefetch_row(stage.row[first + i + stage.ahead], panel_.columns);
      }
      for (int h = 0; h < panel_.heads; ++h) {
        Real dots[kEdges];
        store(dots,
              selects_ ? of_head<true>(stage, first, y, h) : of_head<false>(stage, first, y, h));
        for (int i = 0; i < count; ++i) take(first + i, h, dots[i]);
      }
    }
  }

 private:
  template <bool kSelects>
  __attribute__((noinline)) V of_head(const Stage<T>& stage, int64_t first, const T* const* y,
                                      int head) const {
    const auto lane = lane_numbers<IntOf<T>>();
    const T* const* x = stage.row + first;
    V sum[kEdges];
    DM_UNROLL
    for (int i = 0; i < kEdges; ++i) sum[i] = V{};
    for (int s = head ? head_end_[head - 1] : 0; s < head_end_[head]; ++s) {
      const auto [column, begin, end] = strips_[s];
      const auto columns = stage.columns(column);
      // Reloading the rows' addresses and masks is cheaper than spilling them.
      const Stage<T>& staged = *opaque(&stage);
      x = opaque(x), y = opaque(y);
      DM_UNROLL
      for (int i = 0; i < kEdges; ++i) {
        auto kept = staged.kept(first + i, columns) & ((lane >= begin) & (lane < end));
        if (kSelects) kept &= staged.won(first + i, column);
        sum[i] = add_kept(kept, sum[i], load(x[i] + column), load(y[i] + column));
      }
    }
    return sum_each<Real>(sum);
  }

  // A vector of the panel, and those of its lanes that count.
  struct Strip {
    int column;
    int begin, end;
  };

  const Panel& panel_;
  const bool selects_;  // only winners take part
  const Padded<T> y_;
  Strip strips_[kPanelColumns];
  int head_end_[kPanelColumns];  // one past each head's last strip
};

}  // namespace
}  // namespace dm
