// The sum for rows of up to a cache line, where a mispredicted branch at a row's end costs more
// than the row's edges do. One loop runs over all of a batch's edges: it clears the running sum
// where a row begins, and stores it after every edge. A second loop picks up each row's last sum.
//
// Even and odd edges have a running sum each, which halves the chain of dependent additions.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

constexpr int kNarrowBytes = kCacheLine;

// Only float32 has kernels for less than a vector.
template <class T>
constexpr int kFewestBytes = sizeof(T) == sizeof(float) ? 16 : DM_VECTOR_BYTES;

// A row of sums has at most kBytes.
template <class T, int kBytes, bool kMasked>
class NarrowSum {
 public:
  NarrowSum(const DmMessages& m, const Batch& batch, Stage<T>& stage, const Sink<T>& sink)
      : batch_(batch),
        stage_(stage),
        sink_(sink),
        far_(m.csr.nodes * m.heads * m.head_width * sizeof(T) > kNearBytes) {}

  // Stages and sums the batch.
  __attribute__((noinline)) void run() const {
    stage_.prepare(batch_);
    if (batch_.edges >= kLongRun * batch_.run_count) return sum_long_runs();
    alignas(kCacheLine) Sums sums;
    sum_all(sums);
    write_runs(sums);
  }

 private:
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Ints = Vec<IntOf<T>>;
  static constexpr int kVectors = ceil_div(kBytes, DM_VECTOR_BYTES), kStep = kLanes<Real>;
  static constexpr int kLongRun = 24;            // edges that repay a mispredicted branch
  static constexpr size_t kNearBytes = 1 << 20;  // of an x that stays in the L2 cache

  // Zeros, then the running sum after each edge.
  using Sums = Real[1 + kBatchEdges][kBytes / sizeof(Real)];

  // What the loops read for every edge, held where no store can change it.
  struct Adder {
    DM_INLINE Adder(const Stage<T>& staged, bool is_far) : stage(staged), far(is_far) {
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) columns[v] = stage.columns(v * kStep);
    }

    DM_INLINE void operator()(int64_t e, V (&sum)[kVectors]) const {
      if (far) {
        const T* ahead = stage.row[e + kMostAhead];
        prefetch(ahead);
        prefetch(ahead + kBytes / sizeof(Real) - 1);
      }
      const T* from = stage.row[e];
      const V weight = splat(stage.weight[e]);
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V x = load_short<kBytes>(from + v * kStep);
        // Unlike add_kept(), this leaves only an addition on the path from sum to sum.
        sum[v] += kMasked ? (stage.kept(e, columns[v]) ? x * weight : V{}) : x * weight;
      }
    }

    const Stage<T>& stage;
    const bool far;
    typename Stage<T>::Columns columns[kVectors];
  };

  DM_INLINE void sum_all(Sums& sums) const {
    const Adder add_edge(stage_, far_);
    const int edges = batch_.edges;
    // All ones, except at a row's first two edges.
    alignas(kCacheLine) IntOf<T> continues[kBatchEdges + kStep];
    DM_UNROLL
    for (int e = 0; e < kBatchEdges; e += kStep) store(continues + e, ~Ints{});
    for (int r = 0, runs = batch_.run_count; r < runs; ++r) {
      memset(continues + batch_.runs[r].begin, 0, 2 * sizeof(Real));
    }
    memset(sums[0], 0, kBytes);

    V running[2][kVectors] = {};
    const int rows = ceil_div(batch_.run_count, max(ceil_div(edges, kGroupEdges), 1));
    for (int first = 0, row = batch_.runs[0].row; first < edges; first += kGroupEdges) {
      row = sink_.output.prefetch_rows(row, rows);
      for (int64_t e = first, end = min(first + kGroupEdges, edges); e < end; e += 2) {
        DM_UNROLL
        for (int i = 0; i < 2; ++i) {
          DM_UNROLL
          for (V& sum : running[i]) sum = V(Ints(sum) & continues[e + i]);
          add_edge(e + i, running[i]);
          DM_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const V sum = running[i][v];
            memcpy(sums[e + i + 1] + v * kStep, &sum, kBytes / kVectors);
          }
        }
      }
    }
  }

  DM_INLINE void write_runs(const Sums& sums) const {
    const Run* const runs = batch_.runs;
    const auto sum_of = [&](int r, int v) {
      const Run run = runs[r];
      const auto after = [&](int end) {
        return load_short<kBytes>(sums[end & -(end > run.begin)] + v * kStep);
      };
      return after(run.end) + after(run.end - 1);
    };
    for (int r = 0; r < batch_.run_count; ++r) {
      if (r == 1) {  // only the first and the last run can be part of a row
        r += sink_.output.template write_rows<kVectors>(
            runs[1].row, batch_.run_count - 2, [&](int i, int v) { return sum_of(i + 1, v); });
      }
      V sum[kVectors];
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[v] = sum_of(r, v);
      sink_.write_run(r, 0, sum);
    }
  }

  // The same sums, from a loop for each run.
  DM_INLINE void sum_long_runs() const {
    const Adder add_edge(stage_, far_);
    for (int r = 0; r < batch_.run_count; ++r) {
      V sum[kVectors] = {}, other[kVectors] = {};
      int64_t e = batch_.runs[r].begin;
      const int end = batch_.runs[r].end;
      for (; e + 1 < end; e += 2) add_edge(e, sum), add_edge(e + 1, other);
      if (e < end) add_edge(e, sum);
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[v] += other[v];
      sink_.write_run(r, 0, sum);
    }
  }

  const Batch& batch_;
  Stage<T>& stage_;
  const Sink<T>& sink_;
  const bool far_;
};

}  // namespace
}  // namespace dm
