// The end of a row's reduction: its output, and the merging of a row that several tasks shared.
#pragma once

#include "parallel.h"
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
    const int64_t at = row * width_ + column;
    if (!plain_) {
      V copy[kVectors];  // so that `value` can stay in registers
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) copy[v] = value[v];
      return finish(row, column, copy, kVectors);
    }
    T* out = static_cast<T*>(op_.out) + at;
    DM_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) store(out + v * kLanes<Real>, value[v]);
    constexpr int kLast = (kVectors - 1) * kLanes<Real>;
    store_first(out + kLast, value[kVectors - 1], width_ - column - kLast);
  }

  DM_INLINE void write_winner(int32_t row, int64_t column, Vec<IntOf<T>> winner) const {
    store_first(op_.winner + row * width_ + column,
                __builtin_convertvector(winner, Vec<int32_t, kLanes<Real>>), width_ - column);
  }

  DM_INLINE void write_statistics(int32_t row, int64_t head, V peak, V total) const {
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
  __attribute__((noinline)) void finish(int32_t row, int64_t column, const V* values,
                                        int vectors) const {
    const DmCsr& csr = op_.messages.csr;
    const Real edges = Real(max(csr.ptr[row + 1] - csr.ptr[row], 1));
    const T* residual = static_cast<const T*>(op_.residual);
    for (int v = 0; v < vectors; ++v, column += kLanes<Real>) {
      const int64_t at = row * width_ + column;
      V value = op_.reduce == DM_MEAN ? values[v] / edges : values[v];
      value = value * gain_ + 0;  // the addition turns a negated zero back into +0
      if (residual) {
        value += Real(op_.residual_gain) * load_before(residual + at, residual + csr.rows * width_);
      }
      store_first(static_cast<T*>(op_.out) + at, value, width_ - column);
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
        return Softmax::exp_below(load(part(t).peak + head), peak);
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

}  // namespace
}  // namespace dm
