// The end of a row's reduction: its output, and the merging of a row that several tasks shared.
#pragma once

#include "parallel.h"
#include "prefetch.h"
#include "schedule.h"
#include "softmax.h"

namespace dm {
namespace {

// A row's reduction so far. The arrays have room for a whole vector past their last element.
template <class T>
struct Partial {
  RealOf<T>* value;  // [width]
  IntOf<T>* winner;  // [width]
  RealOf<T>* peak;   // [heads]
  RealOf<T>* total;  // [heads]
};

// Two partial rows for each task: the one that it closes for an earlier task, and its open one.
template <class T>
class Partials {
 public:
  Partials(const DmGatherReduce& op, int64_t tasks)
      : columns_(op.messages.heads * op.messages.head_width + kPadding),
        heads_(op.reduce == DM_SOFTMAX ? op.messages.heads + kPadding : 0),
        winners_(op.winner ? columns_ : 0),
        reals_(2 * tasks * (columns_ + 2 * heads_)),
        ints_(2 * tasks * winners_) {}

  bool allocated() const { return reals_.data && ints_.data; }
  Partial<T> closing(int64_t task) const { return at(2 * task); }
  Partial<T> open(int64_t task) const { return at(2 * task + 1); }

 private:
  static constexpr int kPadding = 16;  // a vector, and a cache line between threads

  Partial<T> at(int64_t i) const {
    RealOf<T>* value = reals_.data + i * (columns_ + 2 * heads_);
    return {value, ints_.data + i * winners_, value + columns_, value + columns_ + heads_};
  }

  const int64_t columns_, heads_, winners_;
  const Scratch<RealOf<T>> reals_;
  const Scratch<IntOf<T>> ints_;
};

// A running maximum. The first edge always wins, then only a larger value or the first NaN.
// The minimum is the maximum of the negated messages.
template <class V, class Ints>
DM_INLINE void keep_larger(V& best, Ints& winner, V value, Ints position) {
  const auto wins = (winner < 0) | (~(value <= best) & (best == best));
  best = wins ? value : best;
  winner = wins ? position : winner;
}

template <class T>
class Output {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;

  explicit Output(const DmGatherReduce& op)
      : op_(op),
        width_(op.messages.heads * op.messages.head_width),
        gain_(Real(op.reduce == DM_MIN ? -op.gain : op.gain)),
        plain_(op.reduce != DM_MEAN && gain_ == 1 && !op.residual) {}

  // Writes kVectors vectors of a row from `column` on. The last may reach past the row's end.
  template <int kVectors>
  DM_INLINE void write(int32_t row, int64_t column, V (&value)[kVectors]) const {
    if (!plain_) {
      V copy[kVectors];  // so that `value` can stay in registers
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) copy[v] = value[v];
      return finish(row, column, copy, kVectors);
    }
    T* out = static_cast<T*>(op_.out) + place(row) + column;
    DM_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) store(out + v * kLanes<Real>, value[v]);
    constexpr int kLast = (kVectors - 1) * kLanes<Real>;
    store_first(out + kLast, value[kVectors - 1], width_ - column - kLast);
  }

  // Writes whole rows from `first` on, with the vectors value(i) for row first + i, and returns
  // how many of the `count` it wrote. Rows are stored in whole vectors, each overwriting what the
  // one before spilled, so it leaves out those that would spill past the last.
  template <int kVectors, class Value>
  DM_INLINE int write_rows(int32_t first, int count, Value value) const {
    const int width = int(width_);
    count = max(count - ceil_div(kVectors * kLanes<Real> - width, width), 0);
    T* out = static_cast<T*>(op_.out) + first * width_;
    const auto write_all = [&](auto finished) {
      for (int i = 0; i < count; ++i, out += width) {
        DM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          store(out + v * kLanes<Real>, finished(first + i, v * kLanes<Real>, value(i, v)));
        }
      }
    };
    if (plain_) {
      write_all([](int32_t, int64_t, V sum) { return sum; });
    } else {
      write_all([this](int32_t row, int64_t column, V sum) { return finished(row, column, sum); });
    }
    return count;
  }

  // Requests up to `count` rows of the output and the residual. Returns the row after them.
  DM_INLINE int32_t prefetch_rows(int32_t first, int count) const {
    const DmCsr& csr = op_.messages.csr;
    const int64_t end = min(int64_t{first} + count, csr.rows);
    for (int64_t at = first * width_; at < end * width_; at += kCacheLine / sizeof(T)) {
      prefetch(static_cast<const T*>(op_.out) + at);
      if (op_.residual) prefetch(static_cast<const T*>(op_.residual) + at);
    }
    prefetch(csr.ptr + min(end + kBatchEdges, csr.rows));
    return int32_t(end);
  }

  // Requests a batch's rows of the output and the residual, for rows that are out of order.
  DM_INLINE void prefetch_runs(const Batch& batch, const Panel& panel) const {
    for (int r = batch.resumed; r < batch.run_count; ++r) {
      const int64_t at = place(batch.runs[r].row) + panel.first;
      prefetch_row(static_cast<const T*>(op_.out) + at, panel.columns);
      if (op_.residual) prefetch_row(static_cast<const T*>(op_.residual) + at, panel.columns);
    }
  }

  DM_INLINE void write_winner(int32_t row, int64_t column, Vec<IntOf<T>> winner) const {
    store_first(op_.winner + row * width_ + column,
                __builtin_convertvector(winner, Vec<int32_t, kLanes<Real>>), width_ - column);
  }

  template <class Heads>
  DM_INLINE void write_statistics(int32_t row, int64_t head, Heads peak, Heads total) const {
    const int64_t heads = op_.messages.heads, at = row * heads + head;
    store_first(static_cast<Real*>(op_.softmax.peak) + at, peak, heads - head);
    store_first(static_cast<Real*>(op_.softmax.total) + at, total, heads - head);
  }

  // Merges the open partials of the tasks [first, last) and the closing one of `last`, in order.
  void merge(int32_t row, const Partials<T>& partials, int64_t first, int64_t last) const {
    const auto part = [&](int64_t t) { return t < last ? partials.open(t) : partials.closing(t); };
    if (op_.reduce == DM_SOFTMAX) normalise(row, part, first, last);
    for (int64_t column = 0; column < width_; column += kLanes<Real>) {
      V value[1] = {};
      auto winner = splat(IntOf<T>(-1));
      for (int64_t t = first; t <= last; ++t) {
        const V next = load(part(t).value + column);
        if (op_.winner) {
          const auto position = load(part(t).winner + column);
          keep_larger(value[0], winner, position < 0 ? value[0] : next, position);
        } else {
          value[0] += next;
        }
      }
      write(row, column, value);
      if (op_.winner) write_winner(row, column, winner);
    }
  }

 private:
  DM_INLINE int64_t place(int32_t row) const { return node_of(op_.messages.csr, row) * width_; }

  // Applies the mean, the gain and the residual.
  DM_INLINE V finished(int32_t row, int64_t column, V value) const {
    const DmCsr& csr = op_.messages.csr;
    if (op_.reduce == DM_MEAN) value /= Real(max(csr.ptr[row + 1] - csr.ptr[row], 1));
    value = value * gain_ + 0;  // the addition turns a negated zero back into +0
    if (const T* residual = static_cast<const T*>(op_.residual)) {
      const T* end = residual + csr.rows * width_;
      value += Real(op_.residual_gain) * load_before(residual + place(row) + column, end);
    }
    return value;
  }

  __attribute__((noinline)) void finish(int32_t row, int64_t column, const V* values,
                                        int vectors) const {
    T* out = static_cast<T*>(op_.out) + place(row);
    for (int v = 0; v < vectors; ++v, column += kLanes<Real>) {
      store_first(out + column, finished(row, column, values[v]), width_ - column);
    }
  }

  // Rescales each part of a shared row from its own peak to the row's peak and total.
  template <class Part>
  void normalise(int32_t row, Part part, int64_t first, int64_t last) const {
    using Softmax = Scores<Real>;
    const int64_t heads = op_.messages.heads, head_width = op_.messages.head_width;
    for (int64_t head = 0; head < heads; head += kLanes<Real>) {
      V peak = splat(-Real(INFINITY)), total = {};
      for (int64_t t = first; t <= last; ++t) peak = max(peak, load(part(t).peak + head));
      const auto share = [&](int64_t t) {
        return exp_negative(Softmax::below(load(part(t).peak + head), peak));
      };
      for (int64_t t = first; t <= last; ++t) total += share(t) * load(part(t).total + head);
      write_statistics(row, head, peak, total);
      for (int64_t t = first; t <= last; ++t) {
        const V factor = share(t) * Softmax::inverse(total);
        for (int lane = 0; lane < min<int64_t>(kLanes<Real>, heads - head); ++lane) {
          Real* value = part(t).value + (head + lane) * head_width;
          for (int64_t c = 0; c < head_width; ++c) value[c] *= factor[lane];
        }
      }
    }
  }

  const DmGatherReduce& op_;
  const int64_t width_;
  const Real gain_;
  const bool plain_;
};

// Takes the results of a batch's runs to the output, or to the task's two partial rows.
template <class T>
class Sink {
 public:
  using V = Vec<RealOf<T>>;

  Sink(const DmGatherReduce& op, const Batch& batch, Cursor start, Partial<T> closing_part,
       Partial<T> open_part)
      : output(op),
        closing(closing_part),
        open(open_part),
        batch_(batch),
        shared_row_(start.slot > op.messages.csr.ptr[start.row] ? start.row : -1) {}

  // Where run r leaves its result, or null if that is the row's output.
  DM_INLINE const Partial<T>* part(int r) const {
    if (batch_.open && r == batch_.run_count - 1) return &open;
    return batch_.runs[r].row == shared_row_ ? &closing : nullptr;
  }

  // A run's own sum. What earlier batches left is added last, which keeps rounding errors small.
  template <int kVectors>
  DM_INLINE void write_run(int r, int64_t column, V (&sum)[kVectors]) const {
    write_sum(r, column, sum, batch_.resumed);
  }

  // The same for the sum of a block, which may have begun in an earlier batch.
  template <int kVectors>
  DM_INLINE void write_sum(int r, int64_t column, V (&sum)[kVectors], bool adds_open) const {
    if (r == 0 && adds_open) {
      const RealOf<T>* earlier = opaque(open.value + column);
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[v] += load(earlier + v * kStep);
    }
    const Partial<T>* to = part(r);
    if (!to) return output.write(batch_.runs[r].row, column, sum);
    RealOf<T>* value = opaque(to->value + column);
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) store(value + v * kStep, sum[v]);
  }

  // The extremum of a row's edges up to the end of run r.
  template <int kVectors>
  DM_INLINE void write_run(int r, int64_t column, V (&best)[kVectors],
                           Vec<IntOf<T>> (&winner)[kVectors]) const {
    const Partial<T>* to = part(r);
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t c = column + v * kStep;
      if (to) store(to->value + c, best[v]);
      if (to) store(to->winner + c, winner[v]);
      if (!to) output.write_winner(batch_.runs[r].row, c, winner[v]);
    }
    if (!to) output.write(batch_.runs[r].row, column, best);
  }

  const Output<T> output;
  const Partial<T> closing, open;

 private:
  static constexpr int kStep = kLanes<RealOf<T>>;

  const Batch& batch_;
  const int32_t shared_row_;  // the row that an earlier task began, or -1
};

inline DmGatherReduce plain_sum(const DmMessages& messages, void* out) {
  return {messages, {}, DM_SUM, out, nullptr, nullptr, 1, 0};
}

// Calls pass(first column, start, stop, closing, open) for each task and panel, then merges the
// rows that tasks shared.
template <class T, class Pass>
const char* reduce_rows(const DmGatherReduce& op, const DmCpu& cpu, Pass pass) {
  const DmCsr& csr = op.messages.csr;
  const Tasks tasks(csr, op.messages.heads * op.messages.head_width);
  const Partials<T> partials(op, tasks.count);
  if (!partials.allocated()) return kOutOfMemory;

  for_each_pass(op.messages, cpu, [&](int64_t task, auto... place) {
    pass(place..., partials.closing(task), partials.open(task));
  });

  const Output<T> output(op);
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
