// Messages of a sparse x. A zero takes neither a draw nor an addition.
//
// The unit of work is a pair of an edge and one of its source's non-zeros. Pairs are lined up
// regardless of edges and rows, so that Philox has one in every lane even for one-hot features, and
// only those that it keeps are looked at again. A task has whole rows and sums in double, so that
// neither the thread count nor a hub can cost a digit.
#pragma once

#include "draw.h"
#include "parallel.h"

namespace dm {
namespace {

// An edge's message for one head, or as much of it as fits into the line.
template <class Real>
struct Piece {
  int32_t row, slot;
  int32_t head;
  int64_t nonzero;  // plus a pair's place in the line, this is its place in x
  Real scale;       // with the graph's own weight
  Real weight;      // and with the call's
};

constexpr int kLine = 1024;  // pairs

// The pairs of a line that the mask has kept, in the order of the rows.
template <class Real>
struct Kept {
  DM_INLINE const Piece<Real>& piece(int i) const { return pieces[piece_of[place[i]]]; }
  DM_INLINE int32_t column(int i) const { return columns[place[i]]; }
  DM_INLINE int64_t nonzero(int i) const { return piece(i).nonzero + place[i]; }

  int count;
  const uint16_t* place;
  const int32_t *piece_of, *columns;
  const Piece<Real>* pieces;
};

// Calls take(Kept) for one line after the other.
template <class Real, class Take>
class Pairs {
 public:
  Pairs(const DmSparse& op, Take take)
      : m_(op.messages), x_(op.x), take_(take), philox_(m_.mask, 0, 0) {}

  void run(int32_t first_row, int32_t last_row) {
    const DmCsr& csr = m_.csr;
    for (int32_t row = first_row; row < last_row; ++row) {
      for (int32_t slot = csr.ptr[row]; slot < csr.ptr[row + 1]; ++slot) {
        if (!csr.transposed) prefetch_source(slot);
        add_edge(row, slot, csr.transposed ? row : csr.index[slot]);
      }
    }
    flush();
  }

 private:
  static constexpr int kStep = kLanes<int32_t>;
  static constexpr int kGroup = 64;  // pairs whose keep bits share a word
  using Ints = Vec<int32_t>;

  DM_INLINE void prefetch_source(int64_t slot) const {
    constexpr int kAhead = 4;
    if (slot + 2 * kAhead >= m_.csr.slots) return;
    __builtin_prefetch(x_.ptr + m_.csr.index[slot + 2 * kAhead]);
    const int64_t first = x_.ptr[m_.csr.index[slot + kAhead]];
    __builtin_prefetch(x_.column + first);
    __builtin_prefetch(static_cast<const Real*>(x_.value) + first);
  }

  DM_INLINE void add_edge(int32_t row, int32_t slot, int32_t source) {
    const DmCsr& csr = m_.csr;
    const int32_t threshold =
        m_.mask.thresholds ? m_.mask.thresholds[source] : int32_t(m_.mask.threshold);
    if (threshold == kDraws) return;
    const int32_t low = csr.id_low[slot], high = csr.id_high ? csr.id_high[slot] : low >> 31;
    Real scale = Real(kDraws) / Real(kDraws - threshold);
    if (csr.weight) scale *= static_cast<const Real*>(csr.weight)[slot];
    const Real* weights = static_cast<const Real*>(m_.edge_weight);
    if (weights) weights += csr.position[slot] * m_.weight_heads;

    const int32_t* const last_column = x_.column + x_.ptr[csr.transposed ? csr.rows : csr.nodes];
    for (int32_t head = 0; head < m_.heads; ++head) {
      const int32_t first_column = head * int32_t(m_.head_width);
      const Real weight = weights ? scale * weights[head] : scale;
      for (int64_t next = x_.ptr[source], end = x_.ptr[source + 1]; next < end;) {
        const int at = pairs_, count = int(min<int64_t>(end - next, kLine - at));
        for (int i = 0; i < count; i += kStep) {  // the next piece overwrites what this spills
          store(column_ + at + i, load_before(x_.column + next + i, last_column) + first_column);
          store(id_low_ + at + i, splat(low));
          store(id_high_ + at + i, splat(high));
          store(threshold_ + at + i, splat(threshold));
          store(piece_ + at + i, splat(piece_count_));
        }
        pieces_[piece_count_++] = {row, slot, head, next - at, scale, weight};
        next += count;
        pairs_ += count;
        if (pairs_ == kLine) flush();
      }
    }
  }

  DM_INLINE uint64_t draw(int first) const {
    uint64_t keep = 0;
    for (int group = 0; group < kGroup; group += kDrawEdges) {
      Philox::Element elements[kPhiloxChains];
      Words draws[kPhiloxChains];
      DM_UNROLL
      for (int i = 0; i < kPhiloxChains; ++i) {
        const int at = first + group + i * kStep;
        elements[i] = {Words(load(id_low_ + at)), Words(load(id_high_ + at)),
                       m_.mask.per_column ? Words(load(column_ + at)) : Words{}};
      }
      philox_.draw_elements(elements, draws);
      DM_UNROLL
      for (int i = 0; i < kPhiloxChains; ++i) {
        const Ints dropped = Ints(draws[i]) < load(threshold_ + first + group + i * kStep);
        keep |= uint64_t{equal_bits(Words(dropped), Words{})} << (group + i * kStep);
      }
    }
    return keep;
  }

  __attribute__((noinline)) void flush() {
    uint64_t keep[kLine / kGroup];
    for (int first = 0; first < pairs_; first += kGroup) {
      const uint64_t present = ~uint64_t{0} >> max(first + kGroup - pairs_, 0);
      keep[first / kGroup] = m_.mask.drops ? draw(first) & present : present;
    }
    // Places are listed eight at a time, so that only one loop's end is hard to predict.
    uint16_t place[kLine + 8];
    int count = 0;
    for (int first = 0; first < pairs_; first += kGroup) {
      uint64_t bits = keep[first / kGroup];
      uint16_t* next = place + count;
      count += __builtin_popcountll(bits);
      for (; bits; next += 8) {
        DM_UNROLL
        for (int i = 0; i < 8; ++i, bits &= bits - 1) {
          next[i] = uint16_t(first + __builtin_ctzll(bits | uint64_t{1} << 63));
        }
      }
    }
    take_(Kept<Real>{count, place, piece_, column_, pieces_});
    pairs_ = piece_count_ = 0;
  }

  const DmMessages& m_;
  const DmNonzeros& x_;
  Take take_;
  const Philox philox_;
  int32_t pairs_ = 0, piece_count_ = 0;
  alignas(64) int32_t column_[kLine + kStep] = {}, id_low_[kLine + kStep] = {},
                                      id_high_[kLine + kStep] = {},
                                      threshold_[kLine + kStep] = {}, piece_[kLine + kStep];
  Piece<Real> pieces_[kLine];
};

// One task's rows, for each of the things that can be asked for.
template <class Real>
class SparseTask {
 public:
  SparseTask(const DmSparse& op, int32_t first_row, int32_t last_row)
      : op_(op),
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
  template <class Take>
  DM_INLINE void for_each_line(Take take) const {
    Pairs<Real, Take>(op_, take).run(first_row_, last_row_);
  }

  template <class Each>
  DM_INLINE void for_each_kept(Each each) const {
    for_each_line([&](const Kept<Real> kept) DM_ALWAYS {
      for (int i = 0; i < kept.count; ++i) each(kept.piece(i), kept.column(i), kept.nonzero(i));
    });
  }

  // Gustavson's method: a dense row of sums, and if kListed, a list of the columns in use.
  template <bool kListed>
  struct Row {
    DM_INLINE void add(int32_t column, double value) {
      if (kListed) {
        list[count] = column;
        count += marks[column] != ~number;
        marks[column] = ~number;
      }
      sums[column] += value;
    }

    double* sums;
    int32_t *marks, *list;
    int32_t number, count;
    int64_t written;  // of a sparse `out`
  };

  template <bool kListed>
  DM_INLINE void finish(Row<kListed>& row) const {
    if (const DmNonzeros& y = op_.y; y.ptr) {
      for (int64_t k = y.ptr[row.number], end = y.ptr[row.number + 1]; k < end; ++k) {
        row.add(y.column[k], op_.y_gain * y_[k]);
      }
    }
    Real* __restrict out = out_ + (kListed ? row.written : row.number * width_);
    for (int64_t i = 0, count = kListed ? row.count : width_; i < count; ++i) {
      double& sum = row.sums[kListed ? row.list[i] : i];
      out[i] = Real(sum);
      sum = 0;
    }
    if (kListed) {
      if (row.count) memcpy(op_.out.column + row.written, row.list, row.count * sizeof(int32_t));
      op_.out.ptr[row.number + 1] = row.count;
    }
    row.written += row.count, row.count = 0, ++row.number;
  }

  template <bool kListed>
  bool sum_rows() const {
    const Scratch<double> sums(width_, kZeroed);
    const Scratch<int32_t> marks(kListed * width_, kZeroed), list(kListed * width_ + 1);
    if (!sums.data || !marks.data || !list.data) return false;
    const int64_t start = kListed ? op_.room[first_row_] : 0;
    Row<kListed> open = {sums.data, marks.data, list.data, first_row_, 0, start};

    for_each_line([&](const Kept<Real> kept) DM_ALWAYS {
      Row<kListed> row = open;  // a copy that can stay in registers
      const Real* const x = x_;
      const double gain = op_.gain;
      for (int i = 0; i < kept.count; ++i) {
        while (__builtin_expect(row.number < kept.piece(i).row, 0)) finish(row);
        row.add(kept.column(i), gain * kept.piece(i).weight * x[kept.nonzero(i)]);
      }
      open = row;
    });
    while (open.number < last_row_) finish(open);
    return true;
  }

  bool dot_edges() const {
    const DmMessages& m = op_.messages;
    const DmNonzeros& y = op_.y;
    const Scratch<Real> spread(y.ptr ? width_ : 0, kZeroed);  // a sparse row of y, made dense
    if (!spread.data) return false;
    const Real* y_row = nullptr;
    int32_t row = -1, slot = -1, head = 0;
    double sum = 0;

    const auto finish_dot = [&] {
      if (slot >= 0) out_[m.csr.position[slot] * m.heads + head] = Real(op_.gain * sum);
    };
    for_each_kept([&](const Piece<Real>& piece, int32_t column, int64_t k) DM_ALWAYS {
      if (piece.slot != slot || piece.head != head) {
        finish_dot();
        slot = piece.slot, head = piece.head, sum = 0;
      }
      if (piece.row != row) {
        row = piece.row;
        y_row = y.ptr ? spread.data : y_ + row * width_;
        if (y.ptr) {
          for (int64_t i = y.ptr[row]; i < y.ptr[row + 1]; ++i) spread.data[y.column[i]] = y_[i];
        }
      }
      sum += double{piece.scale} * x_[k] * y_row[column];
    });
    finish_dot();
    return true;
  }

  bool sum_values() const {
    const int64_t first = op_.x.ptr[first_row_], count = op_.x.ptr[last_row_] - first;
    const Scratch<double> sums(count, kZeroed);
    if (!sums.data) return false;
    const int32_t* target = op_.messages.csr.index;
    for_each_kept([&](const Piece<Real>& piece, int32_t column, int64_t k) DM_ALWAYS {
      sums.data[k - first] += double{piece.weight} * y_[target[piece.slot] * width_ + column];
    });
    for (int64_t i = 0; i < count; ++i) out_[first + i] = Real(op_.gain * sums.data[i]);
    return true;
  }

  const DmSparse& op_;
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

  bool failed = false;
  parallel_for(cpu, tasks, [&](int64_t task) {
    if (!SparseTask<Real>(op, first_row(task), first_row(task + 1)).run()) {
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
