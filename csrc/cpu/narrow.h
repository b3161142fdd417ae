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

// A row of sums has at most kBytes.
template <class T, int kBytes, bool kMasked>
__attribute__((noinline)) void sum_narrow(const Batch& batch, Stage<T>& stage,
                                          const Sink<T>& sink) {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Ints = Vec<IntOf<T>>;
  constexpr int kVectors = ceil_div(kBytes, DM_VECTOR_BYTES), kStep = kLanes<Real>;
  constexpr int kLastColumn = kShortLoadColumns<kBytes, T> - 1;
  const int edges = batch.edges, run_count = batch.run_count;
  stage.prepare_rows(batch);

  // All ones, except at a row's first two edges.
  alignas(kCacheLine) IntOf<T> continues[kBatchEdges + kStep];
  DM_UNROLL
  for (int e = 0; e < kBatchEdges; e += kStep) store(continues + e, ~Ints{});
  for (int r = 0; r < run_count; ++r) memset(continues + batch.runs[r].begin, 0, 2 * sizeof(Real));

  // Zeros, then the running sum after each edge.
  alignas(kCacheLine) Real sums[1 + kBatchEdges][kBytes / sizeof(Real)];
  memset(sums[0], 0, kBytes);
  V running[2][kVectors] = {};
  int64_t next = 0;
  const auto add_pair = [&]() __attribute__((always_inline)) {
    DM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t e = next + i;
      prefetch(stage.row[e + kPrefetchEdges]);
      prefetch(stage.row[e + kPrefetchEdges] + kLastColumn);
      const T* from = stage.row[e];
      const V weight = splat(stage.weight[e]);
      const Ints carried = splat(continues[e]);
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V x = load_short<kBytes>(from + v * kStep);
        V& sum = running[i][v];
        sum = V(Ints(sum) & carried);
        sum = kMasked ? add_kept(stage.keep[0][e], v * kStep, sum, x, weight) : sum + x * weight;
        memcpy(sums[e + 1] + v * kStep, &sum, kBytes / kVectors);
      }
    }
    next += 2;
  };
  // Philox keeps the arithmetic units busy and the sum the load units, so they run interleaved:
  // one group of edges is summed while the next one's mask is drawn.
  for (int drawn = 0; drawn < edges; drawn += kDrawEdges) {
    stage.prefetch_slots(batch, drawn);
    if (kMasked) {
      stage.draw(batch, drawn, [&]() __attribute__((always_inline)) {
        if (next == drawn) return;
        DM_UNROLL
        for (int i = 0; i < kDrawEdges; i += 2 * Philox::kPauses) add_pair();
      });
    }
    while (next < drawn) add_pair();
  }
  while (next < edges) add_pair();

  const auto sum_of = [&](int r, int v) {
    const Run run = batch.runs[r];
    const auto after = [&](int end) {
      return load_short<kBytes>(sums[end & -(end > run.begin)] + v * kStep);
    };
    return after(run.end) + after(run.end - 1);
  };
  int r = 0;
  const auto write_run = [&] {
    V sum[kVectors];
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) sum[v] = sum_of(r, v);
    sink.write_run(r++, 0, sum);
  };
  // Only the first and the last run can be part of a row.
  write_run();
  r += sink.output.template write_rows<kVectors>(batch.runs[0].row + 1, run_count - 2,
                                                 [&](int i, int v) { return sum_of(i + 1, v); });
  while (r < run_count) write_run();
}

}  // namespace
}  // namespace dm
