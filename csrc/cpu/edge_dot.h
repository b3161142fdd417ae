// The masked dot product of each message with its row of y, on the same batches as gather_reduce.
#pragma once

#include "head_dots.h"

namespace dm {
namespace {

// One task's pass over one panel. A head that spans panels adds to what the last pass left.
template <class T>
void dot_pass(const DmEdgeDot& op, int64_t first_column, Cursor start, Cursor stop) {
  using Real = RealOf<T>;
  const DmMessages& m = op.messages;
  const Panel panel(m, first_column);
  Batch batch(m.csr, panel, start, stop);
  Stage<T> stage(m, panel);
  const HeadDots<T> dots(m, op.y, panel);
  Real* const results = static_cast<Real*>(op.out) + panel.first_head;
  const int64_t heads = m.heads;
  const int continued = panel.continues_head() ? 0 : -1;
  while (batch.advance()) {
    prefetch_next(m.csr, batch, m.csr.position, results, heads);
    stage.prepare(batch);
    const int32_t* position = m.csr.position + batch.slot;
    dots.template find<true>(batch, RunNumbers(batch), stage, [&](int e, int h, Real dot) {
      Real& out = results[position[e] * heads + h];
      // A dropped message stays 0 under an infinite weight.
      const Real product = dot * stage.weight[e];
      out = (product != product && dot == 0 ? 0 : product) + (h == continued ? out : 0);
    });
  }
}

template <class T>
const char* edge_dot(const DmEdgeDot& op, const DmCpu& cpu) {
  if (op.softmax.score_src) return "the CPU takes attention's gradient in one pass";
  for_each_pass(op.messages, cpu, [&](int64_t, auto... place) { dot_pass<T>(op, place...); });
  return nullptr;
}

}  // namespace
}  // namespace dm
