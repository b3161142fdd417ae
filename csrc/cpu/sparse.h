// Messages of a sparse x. A zero takes neither a draw nor an addition.
//
// Dropped elements add 0, because a branch on a draw cannot be predicted. A task has whole rows and
// sums in double, so that neither the thread count nor a hub can cost a digit.
#pragma once

#include "../mask.h"
#include "prefetch.h"

namespace dm {
namespace {

// `value` or 0, whatever the value, and without a branch.
DM_INLINE double kept_or_zero(bool kept, double value) {
  using Pair = Vec<double, 2>;
  using Bits = Vec<int64_t, 2>;
  return Pair(Bits(Pair{value, 0}) & Bits{-int64_t{kept}, 0})[0];
}

// An edge's message for one head.
struct SparseMessage {
  int32_t slot, head;
  int32_t first_column;  // of the head
  int64_t begin, end;    // its non-zeros in x
  EdgeMask mask;
  double scale;   // with the graph's own weight
  double weight;  // and with the call's
};

// One task's rows, for each of the things that can be asked for.
template <class Real>
class SparseTask {
 public:
  SparseTask(const DmSparse& op, const uint32_t* r, int32_t first_row, int32_t last_row)
      : op_(op),
        mask_(op.messages.mask),
        r_(r),
        first_row_(first_row),
        last_row_(last_row),
        width_(op.messages.heads * op.messages.head_width),
        x_(static_cast<const Real*>(op.x.value)),
        y_(static_cast<const Real*>(op.y.value)),
        out_(static_cast<Real*>(op.out.value)) {}

  // Returns false if there was no memory.
  bool run() const {
    if (op_.to == DM_TO_ROWS) return op_.out.ptr ? sum_rows<true>() : sum_rows<false>();
    return op_.to == DM_TO_DOTS ? dot_edges() : sum_values();
  }

 private:
  DM_INLINE void prefetch_source(int64_t slot) const {
    constexpr int kAhead = 8, kLine = kCacheLine / sizeof(Real), kMostLines = 8;
    const DmCsr& csr = op_.messages.csr;
    if (slot + 2 * kAhead >= csr.slots) return;
    __builtin_prefetch(op_.x.ptr + csr.index[slot + 2 * kAhead]);
    const int64_t* range = op_.x.ptr + csr.index[slot + kAhead];
    const int64_t begin = range[0], end = min(range[1], begin + kMostLines * kLine);
    const auto request = [&](int64_t k) DM_ALWAYS { prefetch(op_.x.column + k), prefetch(x_ + k); };
    request(begin), request(end);
    for (int64_t k = begin + kLine; k < end; k += kLine) request(k);
  }

  // Calls take(SparseMessage) for each edge of a row and each head.
  template <class Take>
  DM_INLINE void for_each_message(int32_t row, Take take) const {
    const DmMessages& m = op_.messages;
    const DmCsr& csr = m.csr;
    const Real* const of_slot = static_cast<const Real*>(csr.weight);
    const Real* const of_edge = static_cast<const Real*>(m.edge_weight);
    for (int32_t slot = csr.ptr[row], last = csr.ptr[row + 1]; slot < last; ++slot) {
      if (!csr.transposed) prefetch_source(slot);
      const int32_t source = csr.transposed ? row : csr.index[slot];
      const int64_t begin = op_.x.ptr[source], end = op_.x.ptr[source + 1];
      const int32_t threshold =
          m.mask.thresholds ? m.mask.thresholds[source] : int32_t(m.mask.threshold);
      const EdgeMask mask =
          m.mask.drops ? mask_.edge(id_of(csr, slot), threshold) : EdgeMask::all();
      const Real scale = scale_of<Real>(threshold) * (of_slot ? of_slot[slot] : 1);
      for (int32_t head = 0; head < m.heads; ++head) {
        const Real weight = of_edge ? scale * of_edge[csr.position[slot] * m.heads + head] : scale;
        take(SparseMessage{slot, head, head * int32_t(m.head_width), begin, end, mask, scale,
                           weight});
      }
    }
  }

  // Calls take(its place in x, its column of the message, kept) for each non-zero.
  template <class Take>
  DM_INLINE void for_each_nonzero(const SparseMessage& message, Take take) const {
    const int32_t* const columns = op_.x.column;
    const uint32_t* const r = opaque(r_ + message.first_column);
    for (int64_t k = message.begin; k < message.end; ++k) {
      const int64_t column = columns[k];
      take(k, message.first_column + column, message.mask.keeps(r[column]));
    }
  }

  // Gustavson's method: a dense row of sums, and if kListed, a list of the columns in use.
  template <bool kListed>
  struct Row {
    DM_INLINE void add(int64_t column, bool kept, double value) {
      if (kListed) {
        list[count] = int32_t(column);
        count += kept > marks[column];
        marks[column] |= kept;
      }
      sums[column] += kept_or_zero(kept, value);
    }

    double* sums;
    int32_t* marks;  // 1 for a column in the list
    int32_t* list;
    int32_t number, count;
    int64_t written;  // of a sparse `out`
  };

  template <bool kListed>
  DM_INLINE void finish(Row<kListed>& row) const {
    if (const DmNonzeros& y = op_.y; y.ptr) {
      for (int64_t k = y.ptr[row.number], end = y.ptr[row.number + 1]; k < end; ++k) {
        row.add(y.column[k], true, op_.y_gain * y_[k]);
      }
    }
    Real* __restrict out = out_ + (kListed ? row.written : row.number * width_);
    for (int64_t i = 0, count = kListed ? row.count : width_; i < count; ++i) {
      double& sum = row.sums[kListed ? row.list[i] : i];
      out[i] = Real(sum);
      sum = 0;
      if (kListed) row.marks[row.list[i]] = 0;
    }
    if (kListed) {
      if (row.count) memcpy(op_.out.column + row.written, row.list, row.count * sizeof(int32_t));
      op_.out.ptr[row.number + 1] = row.count;
    }
    row.written += row.count, row.count = 0, ++row.number;
  }

  template <bool kListed>
  __attribute__((noinline)) bool sum_rows() const {
    const Scratch<double> sums(width_, kZeroed);
    const Scratch<int32_t> marks(kListed * width_, kZeroed), list(kListed * width_ + 1);
    if (!sums.data || !marks.data || !list.data) return false;
    const int64_t start = kListed ? op_.room[first_row_] : 0;
    Row<kListed> row = {sums.data, marks.data, list.data, first_row_, 0, start};
    while (row.number < last_row_) {
      for_each_message(row.number, [&](const SparseMessage& message) DM_ALWAYS {
        const double weight = op_.gain * message.weight;
        for_each_nonzero(message, [&, x = x_](int64_t k, int64_t column, bool kept)
                                      DM_ALWAYS { row.add(column, kept, weight * x[k]); });
      });
      finish(row);
    }
    return true;
  }

  __attribute__((noinline)) bool dot_edges() const {
    const DmMessages& m = op_.messages;
    const DmNonzeros& y = op_.y;
    const Scratch<Real> spread(y.ptr ? width_ : 0, kZeroed);  // a sparse row of y, made dense
    if (!spread.data) return false;
    for (int32_t row = first_row_; row < last_row_; ++row) {
      const Real* const y_row = y.ptr ? spread.data : y_ + row * width_;
      if (y.ptr) {
        for (int64_t i = y.ptr[row]; i < y.ptr[row + 1]; ++i) spread.data[y.column[i]] = y_[i];
      }
      for_each_message(row, [&](const SparseMessage& message) DM_ALWAYS {
        double sum = 0;
        for_each_nonzero(message, [&](int64_t k, int64_t column, bool kept) DM_ALWAYS {
          sum += kept_or_zero(kept, message.scale * x_[k] * y_row[column]);
        });
        out_[m.csr.position[message.slot] * m.heads + message.head] = Real(op_.gain * sum);
      });
    }
    return true;
  }

  __attribute__((noinline)) bool sum_values() const {
    const int64_t first = op_.x.ptr[first_row_], count = op_.x.ptr[last_row_] - first;
    const Scratch<double> sums(count, kZeroed);
    if (!sums.data) return false;
    const int32_t* target = op_.messages.csr.index;
    for (int32_t row = first_row_; row < last_row_; ++row) {
      for_each_message(row, [&](const SparseMessage& message) DM_ALWAYS {
        const Real* const y_row = y_ + target[message.slot] * width_;
        for_each_nonzero(message, [&](int64_t k, int64_t column, bool kept) DM_ALWAYS {
          sums.data[k - first] += kept_or_zero(kept, message.weight * y_row[column]);
        });
      });
    }
    for (int64_t i = 0; i < count; ++i) out_[first + i] = Real(op_.gain * sums.data[i]);
    return true;
  }

  const DmSparse& op_;
  const Mask mask_;
  const uint32_t* const r_;  // the mask's, for each column
  const int32_t first_row_, last_row_;
  const int64_t width_;
  const Real *const x_, *const y_;
  Real* const out_;
};

template <class Real>
const char* sparse(const DmSparse& op, const DmCpu& cpu) {
  const DmCsr& csr = op.messages.csr;
  const int64_t steps = csr.rows + csr.ptr[csr.rows];
  const int64_t tasks = cpu.threads == 1 ? 1 : min(8 * cpu.threads, ceil_div(steps, 256));
  const auto first_row = [&](int64_t task) { return row_at(csr, steps * task / tasks); };

  const int64_t width = op.messages.heads * op.messages.head_width;
  const Scratch<uint32_t> r(width);
  if (!r.data) return kOutOfMemory;
  const Mask mask(op.messages.mask);
  for (uint32_t c = 0; c < width; ++c) r.data[c] = mask.column(c);

  bool failed = false;
  parallel_for(cpu, tasks, [&](int64_t task) {
    if (!SparseTask<Real>(op, r.data, first_row(task), first_row(task + 1)).run()) {
      __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    }
  });
  if (failed) return kOutOfMemory;

  // Each task has written its rows from the start of their room on, and their lengths to `ptr`.
  const DmNonzeros& out = op.out;
  for (int64_t task = 0; out.ptr && task < tasks; ++task) {
    const int32_t first = first_row(task), last = first_row(task + 1);
    for (int32_t row = first; row < last; ++row) out.ptr[row + 1] += out.ptr[row];
    const int64_t from = op.room[first], to = out.ptr[first], count = out.ptr[last] - to;
    if (from == to || !count) continue;
    Real* values = static_cast<Real*>(out.value);
    memmove(values + to, values + from, count * sizeof(Real));
    memmove(out.column + to, out.column + from, count * sizeof(int32_t));
  }
  return nullptr;
}

}  // namespace
}  // namespace dm
