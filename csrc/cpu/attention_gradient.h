// Attention's three gradients, from one draw of the mask and one gather of the output's gradient.
//
// Over a source's edges, the gradient of x is a weighted sum of the gathered rows, and the gradient
// of an edge's score needs their dot products with x. Those go to `grad_score`, whose sums over
// each source's and each target's edges are two narrow gather-reduces.
#pragma once

#include "gather_reduce.h"
#include "head_dots.h"

namespace dm {
namespace {

// One task's pass over one panel, beside `pass`, which sums the gradient of x.
template <class T>
void differentiate_attention(const DmAttentionGradient& op, GatherPass<T>& pass) {
  using Real = RealOf<T>;
  using Softmax = Scores<Real>;
  using Heads = typename Softmax::Heads;
  enum { kScore, kPeak, kTotal, kDelta, kFields };  // of a target

  const DmMessages& m = op.messages;
  const Panel& panel = pass.panel;
  Batch& batch = pass.batch;
  const Softmax scores{Real(op.negative_slope)};
  HeadWeights<T> weights(m, panel, batch, pass.stage);
  const HeadDots<T> dots(m, op.y, panel);
  const int64_t heads = m.heads, sources = m.csr.rows, targets = m.csr.nodes;
  const int stride = weights.stride, continued = panel.continues_head() ? 0 : -1;
  const Real* const of_target = static_cast<const Real*>(op.of_target);
  Real* const grad_score = static_cast<Real*>(op.grad_score) + panel.first_head;
  Real slope_alpha[kHeadTable], delta[kHeadTable];  // [edges, stride]

  while (batch.advance()) {
    prefetch_next(m.csr, batch, m.csr.index, of_target, kFields * heads);
    prefetch_next(m.csr, batch, m.csr.position, grad_score, heads);
    pass.stage.prepare(batch);
    const RunNumbers run_of(batch);
    const int32_t *index = m.csr.index + batch.slot, *position = m.csr.position + batch.slot;
    const int edges = batch.edges;

    for (int h = 0; h < stride; h += Softmax::kHeads) {
      const int64_t head = panel.first_head + h;
      const auto target = [&](int e, int field) {
        return Softmax::read(of_target, targets, kFields * heads, index[e], field * heads + head);
      };
      alignas(kCacheLine) Heads share[kBatchEdges + kLanes<Real>], slope[kBatchEdges];
      for (int e = 0; e < edges; ++e) {
        const int32_t source = batch.runs[run_of[e]].row;
        const Heads sum =
            Softmax::read(op.score_src, sources, heads, source, head) + target(e, kScore);
        slope[e] = scores.slope(sum);
        share[e] = Softmax::below(scores.activate(sum), target(e, kPeak));
      }
      Softmax::exponentiate(share, edges);
      for (int e = 0; e < edges; ++e) {
        const Heads alpha = share[e] * Softmax::inverse(target(e, kTotal));
        weights.set(e, h, alpha);
        store(slope_alpha + e * stride + h, slope[e] * alpha);
        store(delta + e * stride + h, target(e, kDelta));
      }
    }

    pass.sum_by_head(weights);
    // A head that spans panels adds to what the last pass left.
    dots.template find<false>(batch, run_of, pass.stage, [&](int e, int h, Real dot) {
      Real& out = grad_score[position[e] * heads + h];
      const Real product = dot * pass.stage.weight[e], factor = slope_alpha[e * stride + h];
      out = h == continued ? out + factor * product : factor * (product - delta[e * stride + h]);
    });
  }
}

// out[row] = the sum of the rows of `values`, [positions, heads], of the row's edges.
template <class Real>
const char* sum_edges(const DmCsr& csr, const void* values, int64_t heads, void* out,
                      const DmCpu& cpu) {
  DmMessages m = {};
  m.csr = csr;
  m.csr.index = csr.position;
  m.csr.nodes = csr.slots;
  m.csr.weight = nullptr;
  m.x = values;
  m.weight_heads = m.heads = 1;
  m.head_width = heads;
  return gather_reduce<Real>(plain_sum(m, out), cpu);
}

template <class T>
const char* attention_gradient(const DmAttentionGradient& op, const DmCpu& cpu) {
  const DmGatherReduce sum = plain_sum(op.messages, op.grad_y);
  const auto add_up = [&](const DmCsr& csr, void* out) {
    return sum_edges<RealOf<T>>(csr, op.grad_score, op.messages.heads, out, cpu);
  };
  const char* error = reduce_rows<T>(sum, cpu, [&](auto... place) {
    GatherPass<T> pass(sum, place...);
    differentiate_attention<T>(op, pass);
  });
  if (!error) error = add_up(op.messages.csr, op.grad_src);
  return error ? error : add_up(op.forward, op.grad_dst);
}

}  // namespace
}  // namespace dm
