// The masked dot product of each message with its row of y, on the same batches as gather_reduce.
#pragma once

#include "parallel.h"
#include "softmax.h"
#include "stage.h"

namespace dm {
namespace {

// One task's pass over one panel. A head that spans panels adds to what the last pass left.
template <class T>
class DotPass {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;

  DotPass(const DmEdgeDot& op, int64_t first_column, Cursor start, Cursor stop)
      : op_(op),
        m_(op.messages),
        width_(m_.heads * m_.head_width),
        panel_(m_, first_column),
        batch_(m_.csr, panel_, start, stop),
        stage_(m_, panel_) {
    // Cuts each head into vectors that stay within one word of keep bits.
    for (int h = 0, count = 0; h < panel_.heads; ++h) {
      const int end = panel_.head_start(h + 1);
      for (int c = panel_.head_start(h), lanes; c < end; c += lanes) {
        lanes = min(min(end - c, kLanes<Real>), kWordColumns - c % kWordColumns);
        strips_[count++] = {c, (1u << lanes) - 1};
      }
      head_end_[h] = count;
    }
  }

  void run() {
    const bool last_panel = panel_.first + panel_.columns == width_;
    const bool whole_vectors = m_.head_width % kLanes<Real> == 0;
    while (batch_.advance()) {
      stage_.prepare(batch_);
      for (int r = 0; r < batch_.run_count; ++r) {
        whole_vectors ? multiply_run<true>(batch_.runs[r]) : multiply_run<false>(batch_.runs[r]);
      }
      if (op_.softmax.score_src && last_panel) differentiate_softmax();
    }
  }

 private:
  // Per-edge arrays are in the caller's order, so they are as scattered as the rows of x.
  DM_INLINE void prefetch_results(int64_t slot) const {
    if (slot >= m_.csr.slots) return;
    const int64_t at = m_.csr.position[slot] * m_.heads + panel_.first_head;
    __builtin_prefetch(static_cast<Real*>(op_.out) + at);
    if (const Real* score = static_cast<const Real*>(op_.softmax.score_src)) {
      __builtin_prefetch(static_cast<Real*>(op_.alpha) + at);
      __builtin_prefetch(score + m_.csr.index[slot] * m_.heads);
    }
  }

  // With kWholeVectors, strip s is simply vector s.
  template <bool kWholeVectors>
  DM_INLINE void multiply_run(Run run) const {
    const T* const y_row = static_cast<const T*>(op_.y) + run.row * width_ + panel_.first;
    const T* const y_end = static_cast<const T*>(op_.y) + m_.csr.rows * width_;
    V y[kPanelColumns];
    for (int s = 0; s < head_end_[panel_.heads - 1]; ++s) {
      y[s] = load_before(y_row + strips_[s].column, y_end);
    }
    const bool continued = panel_.first_head * m_.head_width < panel_.first;
    for (int e = run.begin; e < run.end; ++e) {
      const int32_t slot = batch_.slot + e;
      if (!stage_.fetches_rows()) stage_.prefetch_row(e + kPrefetchEdges);
      prefetch_results(int64_t{slot} + kPrefetchEdges);
      const T* x = stage_.row[e];
      Real* out =
          static_cast<Real*>(op_.out) + m_.csr.position[slot] * m_.heads + panel_.first_head;
      for (int h = 0, s = 0; h < panel_.heads; ++h) {
        V sum = {};
        for (; s < head_end_[h]; ++s) {
          const unsigned c = kWholeVectors ? s * kLanes<Real> : strips_[s].column;
          const uint32_t bits = stage_.keep[c / kWordColumns][e] >> c % kWordColumns;
          const V product = load(x + c) * y[s];
          sum += select(kWholeVectors ? bits : bits & strips_[s].lanes, 0, product, V{});
        }
        const Real dot = sum_lanes<Real>(sum);
        // A dropped message stays 0 under an infinite weight.
        out[h] = (dot == 0 ? 0 : dot * stage_.weight[e]) + (h == 0 && continued ? out[0] : 0);
      }
    }
  }

  void differentiate_softmax() const {
    const DmSoftmax& softmax = op_.softmax;
    const Scores<Real> scores(m_, softmax);
    const int32_t *position = m_.csr.position + batch_.slot, *index = m_.csr.index + batch_.slot;
    for (int64_t head = 0; head < m_.heads; head += kLanes<Real>) {
      Real* const out = static_cast<Real*>(op_.out) + head;
      Real* const weights = static_cast<Real*>(op_.alpha) + head;
      const int count = int(min<int64_t>(m_.heads - head, kLanes<Real>));
      Real dot[kBatchEdges][kLanes<Real>];  // past `count`, `out` belongs to other edges
      for (int e = 0; e < batch_.edges; ++e) {
        store(dot[e], V{});
        for (int lane = 0; lane < count; ++lane) dot[e][lane] = out[position[e] * m_.heads + lane];
      }
      for (int r = 0; r < batch_.run_count; ++r) {
        const Run run = batch_.runs[r];
        const V of_target = scores.of_target(softmax.score_dst, run.row, head);
        const V peak = scores.of_target(softmax.peak, run.row, head);
        const V inverse = scores.inverse(scores.of_target(softmax.total, run.row, head));
        const V delta = scores.of_target(op_.delta, run.row, head);
        for (int e = run.begin; e < run.end; ++e) {
          const V sum = scores.of_source(index[e], head) + of_target;
          const V slope = scores.slope(sum);
          const V alpha = scores.exp_below(scores.activate(sum), peak) * inverse;
          const int64_t at = position[e] * m_.heads;
          store_first(weights + at, alpha, count);
          store_first(out + at, slope * alpha * (load(dot[e]) - delta), count);
        }
      }
    }
  }

  struct Strip {
    int column;
    uint32_t lanes;  // a bit for each lane that belongs to the strip
  };

  const DmEdgeDot& op_;
  const DmMessages& m_;
  const int64_t width_;
  const Panel panel_;
  Batch batch_;
  Stage<T> stage_;
  Strip strips_[kPanelColumns];
  int head_end_[kPanelColumns];  // one past each head's last strip
};

template <class T>
const char* edge_dot(const DmEdgeDot& op, const DmCpu& cpu) {
  const int64_t width = op.messages.heads * op.messages.head_width;
  const Tasks tasks(op.messages.csr, width);
  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task), stop = tasks.start(task + 1);
    for (int64_t column = 0; column < width; column += kPanelColumns) {
      DotPass<T>(op, column, start, stop).run();
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace dm
