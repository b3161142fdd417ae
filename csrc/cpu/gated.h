// Messages that are a sum of terms behind a gate, on the same batches as gather_reduce.
// The gate is worked out again from its terms wherever it is needed, and never stored.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

template <class T>
struct PaddedTerms {
  // The terms' rows for one edge.
  struct Rows {
    template <bool kEdgeTerms>
    DM_INLINE auto sum(int column) const {
      const auto ends = load(node + column) + load(row + column);
      return kEdgeTerms ? ends + load(edge + column) : ends;
    }
    const T *node, *row, *edge;
  };

  PaddedTerms(const DmTerms& terms, const DmCsr& csr, int64_t width, const Panel& panel)
      : node(terms.node, csr.nodes, width, panel),
        row(terms.row, csr.rows, width, panel),
        edge(terms.edge, csr.slots, width, panel) {}

  DM_INLINE Rows at(int32_t index, int32_t row_number, int32_t position) const {
    return {node.row(index), row.row(row_number), edge.row(position)};
  }

  const Padded<T> node, row, edge;
};

// One task's pass over one panel. `sum` describes the output in gather_reduce's terms.
template <class T>
class GatedPass {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;

  GatedPass(const DmGated& op, const DmGatherReduce& sum, int64_t first_column, Cursor start,
            Cursor stop, Partial<T> closing, Partial<T> open)
      : op_(op),
        m_(sum.messages),
        width_(m_.heads * m_.head_width),
        panel_(m_, first_column),
        batch_(m_.csr, panel_, start, stop),
        stage_(m_, panel_),
        value_(op.value, op.messages.csr, width_, panel_),
        gate_(op.gate, op.messages.csr, width_, panel_),
        other_(op.other, op.messages.csr, width_, panel_),
        shared_row_(start.slot > m_.csr.ptr[start.row] ? start.row : -1),
        closing_(closing),
        open_(open) {
    // Cuts each head into vectors.
    for (int h = 0; h < panel_.heads; ++h) {
      const int end = panel_.head_start(h + 1);
      for (int c = panel_.head_start(h), lanes; c < end; c += lanes) {
        lanes = min(end - c, kLanes<Real>);
        strips_[strip_count_++] = {c, lanes, h, c + lanes == end};
      }
    }
  }

  void run() {
    const bool edge_terms = op_.value.edge || op_.gate.edge || op_.other.edge;
    while (batch_.advance()) {
      stage_.prepare(batch_);
      edge_terms ? send<true>() : send<false>();
    }
  }

 private:
  template <bool kEdgeTerms>
  DM_INLINE void send() {
    if (op_.to == DM_TO_ROWS) return send<DM_TO_ROWS, kEdgeTerms>();
    op_.to == DM_TO_EDGES ? send<DM_TO_EDGES, kEdgeTerms>() : send<DM_TO_DOTS, kEdgeTerms>();
  }

  // Requests the scattered rows of a later edge.
  template <bool kEdgeTerms>
  DM_INLINE void prefetch_edge(int64_t slot) const {
    if (slot >= m_.csr.slots) return;
    const auto request = [&](const T* row) DM_ALWAYS { prefetch_row(row, panel_.columns); };
    const int32_t index = m_.csr.index[slot], position = m_.csr.position[slot];
    if (m_.x) request((op_.value.node ? value_ : gate_).node.row(index));
    if (op_.gate.node && op_.gate.node != m_.x) request(gate_.node.row(index));
    if (kEdgeTerms) request((op_.gate.edge ? gate_ : value_).edge.row(position));
    if (m_.weight_heads > 1 || op_.to == DM_TO_DOTS) {
      const void* by_head = op_.to == DM_TO_DOTS ? op_.out : m_.edge_weight;
      prefetch(static_cast<const Real*>(by_head) + position * m_.heads);
    }
  }

  template <int kTo, bool kEdgeTerms>
  __attribute__((noinline)) void send() {
    const V above = splat(Real(op_.above)), below = splat(Real(op_.below));
    const bool continued = panel_.continues_head();
    const int strips = strip_count_;
    const auto lane = lane_numbers<IntOf<T>>();
    for (int r = 0; r < batch_.run_count; ++r) {
      const Run run = batch_.runs[r];
      V sum[kPanelColumns];
      for (int s = 0; kTo == DM_TO_ROWS && s < strips; ++s) sum[s] = V{};

      for (int e = run.begin; e < run.end; ++e) {
        prefetch_edge<kEdgeTerms>(int64_t{batch_.slot} + e + kPrefetchEdges);
        const int32_t index = m_.csr.index[batch_.slot + e];
        const int32_t position = m_.csr.position[batch_.slot + e];
        const auto value = value_.at(index, run.row, position);
        const auto gate = gate_.at(index, run.row, position);
        const auto other = other_.at(index, run.row, position);
        const int64_t first_head = position * m_.heads + panel_.first_head;
        const Real* by_head =
            m_.weight_heads > 1 ? static_cast<const Real*>(m_.edge_weight) + first_head : nullptr;
        const Real common = stage_.weight[e];
        V dot = {};
        for (int s = 0; s < strips; ++s) {
          const Strip strip = strips_[s];
          const unsigned c = strip.column;
          const auto kept = stage_.kept(e, stage_.columns(c));
          const V factor = gate.template sum<kEdgeTerms>(c) > 0 ? above : below;
          const V terms = value.template sum<kEdgeTerms>(c);
          // Like a ReLU, a shut gate turns an infinite value into 0, and lets NaN through.
          V message = (factor == 0) & (terms == terms) ? V{} : factor * terms;
          if constexpr (kTo == DM_TO_DOTS) {
            message *= other.template sum<kEdgeTerms>(c);
            dot += kept & (lane < strip.lanes) ? message : V{};
            if (!strip.ends_head) continue;
            Real& out = static_cast<Real*>(op_.out)[first_head + strip.head];
            const Real total = sum_lanes<Real>(dot);
            out = (total == 0 ? 0 : total * common) + (strip.head == 0 && continued ? out : 0);
            dot = V{};
          } else {
            message *= by_head ? common * by_head[strip.head] : common;
            message = kept ? message : V{};
            if constexpr (kTo == DM_TO_ROWS) {
              sum[s] += message;
            } else {
              T* out = static_cast<T*>(op_.out) + position * width_ + panel_.first;
              store_first(out + c, message, strip.lanes);
            }
          }
        }
      }
      if (kTo == DM_TO_ROWS) finish_run(r, sum);
    }
  }

  // Writes run r's sums to its row of the output, or keeps them for the rest of the row.
  DM_INLINE void finish_run(int r, const V* sum) const {
    const int32_t row = batch_.runs[r].row;
    const Partial<T>* to = row == shared_row_ ? &closing_ : nullptr;
    if (batch_.open && r == batch_.run_count - 1) to = &open_;
    for (int s = 0; s < strip_count_; ++s) {
      const int64_t c = panel_.first + strips_[s].column;
      const V value = r == 0 && batch_.resumed ? sum[s] + load(open_.value + c) : sum[s];
      if (to) {
        store_first(to->value + c, value, strips_[s].lanes);
      } else {
        store_first(static_cast<T*>(op_.out) + row * width_ + c, value, strips_[s].lanes);
      }
    }
  }

  struct Strip {
    int column, lanes;
    int head;  // counted from the panel's first
    bool ends_head;
  };

  const DmGated& op_;
  const DmMessages& m_;
  const int64_t width_;
  const Panel panel_;
  Batch batch_;
  Stage<T> stage_;
  const PaddedTerms<T> value_, gate_, other_;
  const int32_t shared_row_;  // the row that an earlier task began, or -1
  const Partial<T> closing_, open_;
  Strip strips_[kPanelColumns];
  int strip_count_ = 0;
};

template <class T>
const char* gated(const DmGated& op, const DmCpu& cpu) {
  DmGatherReduce sum = plain_sum(op.messages, op.out);
  sum.messages.x = op.value.node ? op.value.node : op.gate.node;

  const auto pass = [&](auto... place) { GatedPass<T>(op, sum, place...).run(); };
  if (op.to == DM_TO_ROWS) return reduce_rows<T>(sum, cpu, pass);
  for_each_pass(op.messages, cpu,
                [&](int64_t, auto... place) { pass(place..., Partial<T>{}, Partial<T>{}); });
  return nullptr;
}

}  // namespace
}  // namespace dm
