// Cuts the work into tasks for threads, and a task into panels and batches that stay in the cache.
//
// Tasks are about equal stretches of the sequence "a row's edges, the row's end, the next row's
// edges", so hubs and runs of empty rows balance alike. The cuts depend on the graph and the width
// alone, which is why the thread count cannot change a sum. Within a row they are counted from the
// row's own start, so the order of the rows cannot either.
#pragma once

#include "../dropmessage.h"
#include "parallel.h"
#include "vector.h"

namespace dm {
namespace {

constexpr int kPanelColumns = 256;
constexpr int kBatchEdges = 256;      // at most
constexpr int kBatchElements = 8192;  // edges x columns that a batch aims for
constexpr int kGroupEdges = 32;       // a full batch has a multiple of these

struct Cursor {
  int32_t row, slot;
};

DM_INLINE int32_t node_of(const DmCsr& csr, int32_t row) {
  return csr.order ? csr.order[row] : row;
}

// The last row that starts at or before a step of that sequence.
inline int32_t row_at(const DmCsr& csr, int64_t step) {
  int64_t low = 0, high = csr.rows;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (csr.ptr[middle] + middle <= step) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return int32_t(low);
}

class Tasks {
 public:
  Tasks(const DmCsr& csr, int64_t width) : csr_(csr) {
    constexpr int64_t kElements = 1 << 17, kMostTasks = 1024;
    const int64_t steps = csr.rows + csr.ptr[csr.rows];
    length_ =
        max(min(max(kElements / width, int64_t{256}), int64_t{4096}), ceil_div(steps, kMostTasks));
    count = ceil_div(steps, length_);
  }

  // Where a task starts, and the one before it stops. A row is cut after each `length_` edges, as
  // long as that many are left. A task may be empty.
  Cursor start(int64_t task) const {
    const int64_t step = min(task * length_, csr_.rows + csr_.ptr[csr_.rows]);
    const int32_t row = row_at(csr_, step), first = csr_.ptr[row];
    const int64_t piece = (step - row - first) / length_;
    const bool in_rest = piece && piece == (csr_.ptr[row + 1] - first) / length_;
    if (in_rest) return {row + 1, csr_.ptr[row + 1]};
    return {row, int32_t(first + piece * length_)};
  }

  // The task that a row begins in, if it is cut.
  int64_t first_of(int32_t row) const { return ceil_div(int64_t{csr_.ptr[row]} + row, length_); }

  int64_t count;

 private:
  const DmCsr& csr_;
  int64_t length_;
};

// Calls pass(task, first column, start, stop) for each task, on one panel after the other.
template <class Pass>
void for_each_pass(const DmMessages& m, const DmCpu& cpu, Pass pass) {
  const int64_t width = m.heads * m.head_width;
  const Tasks tasks(m.csr, width);
  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task), stop = tasks.start(task + 1);
    for (int64_t column = 0; column < width; column += kPanelColumns)
      pass(task, column, start, stop);
  });
}

// The columns that one pass over a task covers, and the heads that they touch.
struct Panel {
  Panel(const DmMessages& m, int64_t first_column)
      : first(first_column),
        columns(int(min<int64_t>(m.heads * m.head_width - first, kPanelColumns))),
        first_head(first / m.head_width),
        heads(int((first + columns - 1) / m.head_width - first_head + 1)),
        head_width(m.head_width) {}

  // The panel's first column of its head number `head`; `heads` gives the panel's end.
  int head_start(int head) const {
    return int(min<int64_t>(max<int64_t>((first_head + head) * head_width - first, 0), columns));
  }

  // Whether its first head began in the panel before.
  bool continues_head() const { return first_head * head_width < first; }

  const int64_t first;
  const int columns;
  const int64_t first_head;
  const int heads;
  const int64_t head_width;
};

// The edges of one row within a batch.
struct Run {
  int32_t row;
  int begin, end;
};

// Consecutive edges, regardless of rows: that keeps every lane busy while they are staged.
// A long row has blocks of kBatchEdges edges, and no run reaches from one into the next.
class Batch {
 public:
  Batch(const DmCsr& csr, const Panel& panel, Cursor start, Cursor stop)
      : csr_(csr),
        capacity_(
            min(max(kBatchElements / panel.columns / kGroupEdges, 1) * kGroupEdges, kBatchEdges)),
        next_(start),
        stop_(stop) {}

  // Moves to the next batch. Returns false at the end of the task.
  bool advance() {
    if (next_.row == stop_.row && next_.slot == stop_.slot) return false;
    after_block = open && (!in_block || (after_block && run_count == 1));
    resumed = open, resumed_in_block = in_block;
    slot = next_.slot;
    int32_t row = next_.row, room = min(stop_.slot - slot, capacity_);
    const int32_t before = slot - csr_.ptr[row], left_in_block = kBatchEdges - before % kBatchEdges;
    if (csr_.ptr[row + 1] - slot > left_in_block) room = min(room, left_in_block);
    const int32_t limit = slot + room;
    int count = 0, end = 0;
    for (; row < stop_.row && csr_.ptr[row + 1] <= limit && count < kBatchEdges; ++row) {
      runs[count++] = {row, end, csr_.ptr[row + 1] - slot};
      end = csr_.ptr[row + 1] - slot;
    }
    open = count < kBatchEdges && slot + end < limit;
    if (open) runs[count++] = {row, end, limit - slot};
    run_count = count;
    edges = runs[count - 1].end;
    next_ = {row, slot + edges};
    in_block = open && next_.slot != stop_.slot && (next_.slot - csr_.ptr[row]) % kBatchEdges;
    return true;
  }

  int32_t slot = 0;  // of edge 0
  int edges = 0;
  bool resumed = false;           // the first run continues one of the previous batch
  bool open = false;              // the last run does not reach its row's end
  bool in_block = false;          // nor the end of its block or task
  bool resumed_in_block = false;  // the previous batch was `in_block`
  bool after_block = false;       // the first run's row has had an earlier block in this task
  int run_count = 0;
  Run runs[kBatchEdges];

 private:
  const DmCsr& csr_;
  const int capacity_;
  Cursor next_;
  const Cursor stop_;
};

// The number of each edge's run, found without a branch on a run's length. Edge -1 is in none.
class RunNumbers {
 public:
  explicit RunNumbers(const Batch& batch) {
    memset(numbers_, 0xFF, sizeof numbers_);
    for (int r = 0; r < batch.run_count; ++r) numbers_[1 + batch.runs[r].begin] = int16_t(r);
    int16_t number = 0;
    for (int e = 1; e <= batch.edges; ++e) numbers_[e] = number = max(number, numbers_[e]);
  }

  DM_INLINE int operator[](int edge) const { return numbers_[1 + edge]; }

 private:
  int16_t numbers_[kBatchEdges + 2];
};

}  // namespace
}  // namespace dm
