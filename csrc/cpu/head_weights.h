// A batch's weights where they differ by head: the caller's `[positions, heads]`, or attention's.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

// A Real for each edge of a batch and each head of a panel, with room for a vector more.
constexpr int kHeadTable = kBatchElements + 4 * kBatchEdges + kLanes<float>;
static_assert(kGroupEdges * kPanelColumns <= kBatchElements);

template <class T>
class HeadWeights {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Softmax = Scores<Real>;
  using Heads = typename Softmax::Heads;

  HeadWeights(const DmMessages& m, const Panel& panel, const Batch& batch, const Stage<T>& stage)
      : stride(ceil_div(panel.heads, Softmax::kHeads) * Softmax::kHeads),
        m_(m),
        panel_(panel),
        batch_(batch),
        stage_(stage) {
    for (int c = 0, head = 0; c < ceil_div(panel.columns, kLanes<Real>) * kLanes<Real>; ++c) {
      if (head + 1 < panel.heads && c == panel.head_start(head + 1)) ++head;
      const int v = c / kLanes<Real>, lane = c % kLanes<Real>;
      if (lane == 0) vector_head_[v] = head;
      lane_head_[v][lane] = head - vector_head_[v];
    }
  }

  // The weight of a vector of the panel that lies within one head.
  DM_INLINE V of_vector(int64_t edge, int vector) const {
    return splat(weight_[edge * stride + vector_head_[vector]]);
  }

  // The weights of any vector of the panel.
  DM_INLINE V of_lanes(int64_t edge, int vector) const {
    return look_up(weight_ + edge * stride + vector_head_[vector], lane_head_[vector]);
  }

  // Sets some heads of an edge to `value` times the stage's weight.
  DM_INLINE void set(int edge, int head, Heads value) {
    store(weight_ + edge * stride + head, value * stage_.weight[edge]);
  }

  // The caller's weights, times `sign`.
  void find_given(Real sign) {
    const bool by_head = m_.weight_heads > 1;
    const int32_t* position = m_.csr.position + batch_.slot;
    if (by_head) prefetch_next(m_.csr, batch_, m_.csr.position, weights(), m_.heads);
    for (int h = 0; h < stride; h += Softmax::kHeads) {
      const int64_t head = panel_.first_head + h;
      for (int e = 0; e < batch_.edges; ++e) {
        set(e, h,
            by_head ? sign * Softmax::read(weights(), m_.csr.slots, m_.heads, position[e], head)
                    : sign - Heads{});
      }
    }
  }

  // The online softmax. It rescales the sum that a resumed row carries, and normalises the weights
  // of a row that ends here, so what remains is a plain weighted sum.
  void find_attention(const DmSoftmax& softmax, const Sink<T>& sink) {
    const Real* of_source = static_cast<const Real*>(softmax.score_src);
    prefetch_next(m_.csr, batch_, m_.csr.index, of_source, m_.heads);
    const RunNumbers run_of(batch_);
    for (int h = 0; h < stride; h += Softmax::kHeads) attend(softmax, sink, run_of, h);
  }

  const int stride;  // the panel's heads, in whole vectors of Heads

 private:
  const Real* weights() const { return static_cast<const Real*>(m_.edge_weight); }

  // No loop here depends on a row's length: each edge leaves its run's peak and total so far.
  DM_INLINE void attend(const DmSoftmax& softmax, const Sink<T>& sink, const RunNumbers& run_of,
                        int h) {
    using Flags = Vec<IntOf<T>, Softmax::kHeads>;
    const Softmax scores{Real(softmax.negative_slope)};
    const int edges = batch_.edges, runs = batch_.run_count;
    const int64_t head = panel_.first_head + h, heads = m_.heads;
    const int64_t sources = m_.csr.nodes, targets = m_.csr.rows;
    const int32_t* index = m_.csr.index + batch_.slot;
    const void* of_source = softmax.score_src;
    const Heads lowest = Softmax::kLowest - Heads{};
    const auto continued = [&](int e, Heads running, Heads fresh) {
      const Flags same = -IntOf<T>(run_of[e] == run_of[e - 1]) - Flags{};
      return Heads((Flags(running) & same) | (Flags(fresh) & ~same));
    };

    Heads of_target[kBatchEdges], peak[kBatchEdges], total[kBatchEdges];
    for (int r = 0; r < runs; ++r) {
      of_target[r] = Softmax::read(softmax.score_dst, targets, heads, batch_.runs[r].row, head);
      peak[r] = lowest;
      total[r] = Heads{};
    }
    alignas(kCacheLine) Heads share[kBatchEdges + 1 + kLanes<Real>];
    Heads running = lowest;
    for (int e = 0; e < edges; ++e) {
      const Heads sum =
          Softmax::read(of_source, sources, heads, index[e], head) + of_target[run_of[e]];
      share[e] = scores.activate(sum);
      peak[run_of[e]] = running = max(continued(e, running, lowest), share[e]);
    }
    // What earlier batches left of the first row counts like one more edge.
    share[edges] = batch_.resumed ? load_bytes<Heads>(sink.open.peak + head) : lowest;
    peak[0] = max(peak[0], share[edges]);
    share[edges] = Softmax::below(share[edges], peak[0]);
    for (int e = 0; e < edges; ++e) share[e] = Softmax::below(share[e], peak[run_of[e]]);
    Softmax::exponentiate(share, edges + 1);
    for (int e = 0; e < edges; ++e) {
      total[run_of[e]] = running = continued(e, running, Heads{}) + share[e];
    }
    if (batch_.resumed) total[0] += share[edges] * load_bytes<Heads>(sink.open.total + head);

    Heads* const factor = of_target;
    for (int r = 0; r < runs; ++r) {
      const Partial<T>* to = sink.part(r);
      factor[r] = to ? Real(1) - Heads{} : Softmax::inverse(total[r]);
      if (to) store(to->peak + head, peak[r]);
      if (to) store(to->total + head, total[r]);
      if (!to) sink.output.write_statistics(batch_.runs[r].row, head, peak[r], total[r]);
    }
    for (int e = 0; e < edges; ++e) set(e, h, share[e] * factor[run_of[e]]);
    for (int lane = 0; batch_.resumed && lane < min(Softmax::kHeads, panel_.heads - h); ++lane) {
      const Real carry = share[edges][lane] * factor[0][lane];
      Real* value = sink.open.value + panel_.first;
      const int end = panel_.head_start(h + lane + 1);
      for (int c = panel_.head_start(h + lane); c < end; ++c) value[c] *= carry;
    }
  }

  static constexpr int kPanelVectors = kPanelColumns / kLanes<Real>;

  const DmMessages& m_;
  const Panel& panel_;
  const Batch& batch_;
  const Stage<T>& stage_;
  int vector_head_[kPanelVectors];               // the head of each vector's first lane
  Vec<IntOf<T>> lane_head_[kPanelVectors];       // each lane's head, counted from that one
  alignas(kCacheLine) Real weight_[kHeadTable];  // [edges, stride]
};

}  // namespace
}  // namespace dm
