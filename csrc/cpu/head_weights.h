// A batch's weights where they differ by head: the caller's `[positions, heads]`, or attention's.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

template <class T>
class HeadWeights {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;

  HeadWeights(const DmGatherReduce& op, const Panel& panel, const Batch& batch,
              const Stage<T>& stage, const Sink<T>& sink)
      : op_(op),
        m_(op.messages),
        panel_(panel),
        batch_(batch),
        stage_(stage),
        sink_(sink),
        stride_(ceil_div(panel.heads, kLanes<Real>) * kLanes<Real>) {
    map_heads();
  }

  void prepare() { op_.reduce == DM_SOFTMAX ? find_attention_weights() : find_head_weights(); }

  // The weight of a vector of the panel that lies within one head.
  DM_INLINE V of_vector(int edge, int vector) const {
    return splat(weight_[edge * stride_ + vector_head_[vector]]);
  }

  // The weights of any vector of the panel.
  DM_INLINE V of_lanes(int edge, int vector) const {
    return look_up(weight_ + edge * stride_ + vector_head_[vector], lane_head_[vector]);
  }

 private:
  void map_heads() {
    for (int c = 0, head = 0; c < ceil_div(panel_.columns, kLanes<Real>) * kLanes<Real>; ++c) {
      if (head + 1 < panel_.heads && c == panel_.head_start(head + 1)) ++head;
      const int v = c / kLanes<Real>, lane = c % kLanes<Real>;
      if (lane == 0) vector_head_[v] = head;
      lane_head_[v][lane] = head - vector_head_[v];
    }
  }

  void find_head_weights() {
    const Real sign = op_.reduce == DM_MIN ? -1 : 1;
    const Real* weights = static_cast<const Real*>(m_.edge_weight);
    for (int e = 0; e < batch_.edges; ++e) {
      const Real common = sign * stage_.weight[e];
      Real* to = weight_ + e * stride_;
      if (m_.weight_heads > 1) {
        const Real* from =
            weights + m_.csr.position[batch_.slot + e] * m_.heads + panel_.first_head;
        for (int h = 0; h < panel_.heads; ++h) to[h] = common * from[h];
      } else {
        for (int h = 0; h < stride_; h += kLanes<Real>) store(to + h, splat(common));
      }
    }
  }

  // The online softmax, one run at a time. It rescales the sum that a resumed row carries, and
  // normalises the weights of a row that ends here, so what remains is a plain weighted sum.
  void find_attention_weights() {
    const Scores<Real> scores(m_, op_.softmax);
    const int32_t* index = m_.csr.index + batch_.slot;
    const int64_t stop = min<int64_t>(2 * batch_.edges, m_.csr.slots - batch_.slot);
    for (int e = batch_.edges; e < stop; ++e) {  // for the next batch
      __builtin_prefetch(static_cast<const Real*>(op_.softmax.score_src) + index[e] * m_.heads);
    }
    for (int h = 0; h < panel_.heads; h += kLanes<Real>) {
      const int64_t head = panel_.first_head + h;
      const auto weight = [&](int e) { return weight_ + e * stride_ + h; };
      for (int e = 0; e < batch_.edges; ++e) store(weight(e), scores.of_source(index[e], head));

      for (int r = 0; r < batch_.run_count; ++r) {
        const Run run = batch_.runs[r];
        const bool resumed = r == 0 && batch_.resumed;
        const V old_peak = resumed ? load(sink_.open.peak + head) : splat(-Real(INFINITY));
        const V of_target = scores.of_target(op_.softmax.score_dst, run.row, head);
        V peak = old_peak;
        for (int e = run.begin; e < run.end; ++e) {
          const V score = scores.activate(load(weight(e)) + of_target);
          store(weight(e), score);
          peak = max(peak, score);
        }
        V carry = resumed ? scores.exp_below(old_peak, peak) : V{};
        V total = {};
        for (int e = run.begin; e < run.end; ++e) {
          const V share = scores.exp_below(load(weight(e)), peak);
          store(weight(e), share * stage_.weight[e]);
          total += share;
        }
        if (resumed) total += carry * load(sink_.open.total + head);
        if (const Partial<T>* to = sink_.part(r)) {
          store(to->peak + head, peak);
          store(to->total + head, total);
        } else {
          sink_.output.write_statistics(run.row, head, peak, total);
          const V inverse = scores.inverse(total);
          for (int e = run.begin; e < run.end; ++e) store(weight(e), load(weight(e)) * inverse);
          carry *= inverse;
        }
        for (int lane = 0; resumed && lane < min(kLanes<Real>, panel_.heads - h); ++lane) {
          Real* value = sink_.open.value + panel_.first;
          const int end = panel_.head_start(h + lane + 1);
          for (int c = panel_.head_start(h + lane); c < end; ++c) value[c] *= carry[lane];
        }
      }
    }
  }

  static constexpr int kPanelVectors = kPanelColumns / kLanes<Real>;
  static constexpr int kWeights =
      kBatchElements + kDrawEdges * kPanelColumns + kBatchEdges * kLanes<Real>;

  const DmGatherReduce& op_;
  const DmMessages& m_;
  const Panel& panel_;
  const Batch& batch_;
  const Stage<T>& stage_;
  const Sink<T>& sink_;
  const int stride_;                        // the panel's heads, in whole vectors
  int vector_head_[kPanelVectors];          // the head of each vector's first lane
  Vec<IntOf<T>> lane_head_[kPanelVectors];  // each lane's head, counted from that one
  Real weight_[kWeights];                   // [edges, stride_]
};

}  // namespace
}  // namespace dm
