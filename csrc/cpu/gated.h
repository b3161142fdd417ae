// Messages that are a sum of terms behind a gate, on the same batches as gather_reduce.
// The gate is worked out again from its terms wherever it is needed, and never stored.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

// One panel of a matrix, where a whole vector can be read at any column. A null matrix is zeros.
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

 private:
  const T* const data_;
  const int64_t width_, first_, tail_start_;
  T tail_[kPanelColumns + 2 * kLanes<RealOf<T>>];
};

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
    // Cuts each head into vectors that stay within one word of keep bits.
    for (int h = 0; h < panel_.heads; ++h) {
      const int end = panel_.head_start(h + 1);
      for (int c = panel_.head_start(h), lanes; c < end; c += lanes) {
        lanes = min(min(end - c, kLanes<Real>), kWordColumns - c % kWordColumns);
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
  DM_INLINE void prefetch(int64_t slot) const {
    if (slot >= m_.csr.slots) return;
    const auto request = [&](const T* row) {
      for (int c = 0; c < panel_.columns; c += kCacheLine / sizeof(T)) __builtin_prefetch(row + c);
    };
    const int32_t index = m_.csr.index[slot], position = m_.csr.position[slot];
    if (op_.value.node) request(value_.node.row(index));
    if (op_.gate.node && op_.gate.node != op_.value.node) request(gate_.node.row(index));
    if (kEdgeTerms) request((op_.gate.edge ? gate_ : value_).edge.row(position));
    if (m_.weight_heads > 1 || op_.to == DM_TO_DOTS) {
      const void* by_head = op_.to == DM_TO_DOTS ? op_.out : m_.edge_weight;
      __builtin_prefetch(static_cast<const Real*>(by_head) + position * m_.heads);
    }
  }

  template <int kTo, bool kEdgeTerms>
  __attribute__((noinline)) void send() {
    const V above = splat(Real(op_.above)), below = splat(Real(op_.below));
    const bool continued = panel_.first_head * m_.head_width < panel_.first;
    const int strips = strip_count_;
    for (int r = 0; r < batch_.run_count; ++r) {
      const Run run = batch_.runs[r];
      V sum[kPanelColumns];
      for (int s = 0; kTo == DM_TO_ROWS && s < strips; ++s) sum[s] = V{};

      for (int e = run.begin; e < run.end; ++e) {
        prefetch<kEdgeTerms>(int64_t{batch_.slot} + e + kPrefetchEdges);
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
          const uint32_t bits = stage_.keep[c / kWordColumns][e] >> c % kWordColumns;
          const V factor = gate.template sum<kEdgeTerms>(c) > 0 ? above : below;
          const V terms = value.template sum<kEdgeTerms>(c);
          // Like a ReLU, a shut gate turns an infinite value into 0, and lets NaN through.
          V message = (factor == 0) & (terms == terms) ? V{} : factor * terms;
          if constexpr (kTo == DM_TO_DOTS) {
            message *= other.template sum<kEdgeTerms>(c);
            dot += select(bits & ((1u << strip.lanes) - 1), 0, message, V{});
            if (!strip.ends_head) continue;
            Real& out = static_cast<Real*>(op_.out)[first_head + strip.head];
            const Real total = sum_lanes<Real>(dot);
            out = (total == 0 ? 0 : total * common) + (strip.head == 0 && continued ? out : 0);
            dot = V{};
          } else {
            message *= by_head ? common * by_head[strip.head] : common;
            message = select(bits, 0, message, V{});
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
  DmGatherReduce sum = {};
  sum.messages = op.messages;
  sum.reduce = DM_SUM;
  sum.out = op.out;
  sum.gain = 1;
  // The stage requests the rows of x while it draws the mask.
  sum.messages.x = op.value.node ? op.value.node : op.gate.node;
  if (!sum.messages.x) sum.messages.csr.nodes = 0;

  const DmCsr& csr = op.messages.csr;
  const int64_t width = op.messages.heads * op.messages.head_width;
  const Tasks tasks(csr, width);
  const Partials<T> partials(sum, tasks.count);
  if (!partials.allocated()) return kOutOfMemory;
  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task), stop = tasks.start(task + 1);
    for (int64_t column = 0; column < width; column += kPanelColumns) {
      GatedPass<T>(op, sum, column, start, stop, partials.closing(task), partials.open(task)).run();
    }
  });
  if (op.to != DM_TO_ROWS) return nullptr;

  const Output<T> output(sum);
  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task);
    const int32_t row = start.row;
    if (start.slot > csr.ptr[row] && tasks.start(task + 1).row > row) {
      output.merge(row, partials, tasks.first_of(row), task);
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace dm
