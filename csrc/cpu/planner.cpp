// Validates, sorts and weighs edges.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "parallel.h"

namespace dm {
namespace {

constexpr int64_t kGrain = 1 << 15;  // elements that are worth a thread

// Equal parts of [0, count).
struct Parts {
  Parts(int64_t elements, int64_t most)
      : elements(elements), count(std::clamp<int64_t>(elements / kGrain, 1, most)) {}
  int64_t start(int64_t part) const { return elements * part / count; }
  const int64_t elements, count;
};

struct Summary {
  int64_t low = INT64_MAX, high = INT64_MIN, flag = 0;
};

template <class Index>
Summary narrow(const DmNarrow& op, int64_t end, int64_t first, int64_t last) {
  const Index* values = static_cast<const Index*>(op.values) + end * op.count;
  int32_t* narrow = op.narrow + end * op.count;
  Summary summary;
  if (op.compare) {
    for (int64_t i = first; i < last; ++i) summary.flag |= values[i] ^ narrow[i];
    return summary;
  }
  for (int64_t i = first; i < last; ++i) {
    summary.low = std::min<int64_t>(summary.low, values[i]);
    summary.high = std::max<int64_t>(summary.high, values[i]);
    narrow[i] = int32_t(values[i]);
  }
  summary.flag = !std::is_sorted(values + std::max<int64_t>(first - 1, 0), values + last);
  return summary;
}

// For edges that are in order already: a row starts where the rows step up to it.
void compress(const DmSort& op, const DmCpu& cpu) {
  const Parts parts(op.edges, 4 * cpu.threads);
  parallel_for(cpu, parts.count, [&](int64_t part) {
    for (int64_t e = parts.start(part), end = parts.start(part + 1); e < end; ++e) {
      op.position[e] = int32_t(e);
      for (int64_t r = e ? op.row[e - 1] + 1 : 0; r <= op.row[e]; ++r) op.ptr[r] = int32_t(e);
    }
  });
  const int64_t after = op.edges ? op.row[op.edges - 1] + 1 : 0;
  std::fill(op.ptr + after, op.ptr + op.rows + 1, int32_t(op.edges));
}

template <bool kLoops>
const char* sort(const DmSort& op, const DmCpu& cpu) {
  const int64_t edges = op.edges, buckets = op.rows + 1;  // the last one takes replaced loops
  // Each part of the edges has its own counters. Together they are no larger than the edges.
  const Parts parts(edges, std::clamp<int64_t>(edges / buckets, 1, cpu.threads));
  const Scratch<int32_t> counters(parts.count * buckets);
  if (!counters.data) return kOutOfMemory;
  dm_cpu_advise_huge_pages(counters.data, parts.count * buckets * sizeof(int32_t));
  const int32_t *row = op.row, *node = op.node, rows = int32_t(op.rows);
  int32_t *position = op.position, *index = op.index, *id = op.id;
  const auto bucket = [=](int64_t e) { return kLoops && row[e] == node[e] ? rows : row[e]; };

  parallel_for(cpu, parts.count, [&](int64_t part) {
    int32_t* count = counters.data + part * buckets;
    std::fill_n(count, buckets, 0);
    for (int64_t e = parts.start(part), end = parts.start(part + 1); e < end; ++e) {
      ++count[bucket(e)];
    }
  });

  int32_t slot = 0;
  for (int64_t r = 0; r < buckets; ++r) {
    op.ptr[r] = slot;
    for (int64_t part = 0; part < parts.count; ++part) {
      slot += std::exchange(counters.data[part * buckets + r], slot);
    }
    if (kLoops && r < op.loops) position[slot++] = int32_t(edges + r);
  }

  parallel_for(cpu, parts.count, [&](int64_t part) {
    int32_t* next = counters.data + part * buckets;
    for (int64_t e = parts.start(part), end = parts.start(part + 1); e < end; ++e) {
      position[next[bucket(e)]++] = int32_t(e);
    }
  });

  // Scattered reads overlap better than a second stream of scattered writes.
  const Parts slots(edges + op.loops, 4 * cpu.threads);
  parallel_for(cpu, slots.count, [&](int64_t part) {
    for (int64_t s = slots.start(part), end = slots.start(part + 1); s < end; ++s) {
      const int32_t e = position[s], loop = int32_t(e - edges);
      index[s] = kLoops && loop >= 0 ? loop : node[e];
      if (kLoops && id) id[s] = loop >= 0 ? -1 - loop : e;
    }
  });
  return nullptr;
}

template <class Real>
void weigh(const DmWeigh& op, const DmCpu& cpu) {
  const auto factor = [](const void* array, int64_t i) {
    return array ? static_cast<const Real*>(array)[i] : Real(1);
  };
  Real* out = static_cast<Real*>(op.out);
  const Parts parts(op.ptr[op.rows], 4 * cpu.threads);
  parallel_for(cpu, parts.count, [&](int64_t part) {
    const int64_t end = parts.start(part + 1);
    int64_t s = parts.start(part);
    for (int64_t r = std::upper_bound(op.ptr, op.ptr + op.rows, s) - op.ptr - 1; s < end; ++r) {
      const Real of_row = factor(op.of_row, r);
      for (const int64_t stop = std::min<int64_t>(op.ptr[r + 1], end); s < stop; ++s) {
        out[s] = factor(op.weight, op.position[s]) * (of_row * factor(op.of_node, op.index[s]));
      }
    }
  });
  std::fill(out + op.ptr[op.rows], out + op.slots, Real(0));
}

}  // namespace
}  // namespace dm

const char* dm_cpu_narrow(const DmNarrow* op, const DmCpu* cpu) {
  using namespace dm;
  constexpr int kMostParts = 64;
  const Parts parts(op->count, kMostParts);
  const auto run = op->value_bytes == 8 ? narrow<int64_t> : narrow<int32_t>;
  for (int64_t end = 0; end < op->ends; ++end) {
    Summary summaries[kMostParts], all;
    parallel_for(*cpu, parts.count, [&](int64_t part) {
      summaries[part] = run(*op, end, parts.start(part), parts.start(part + 1));
    });
    for (const Summary& part : summaries) {
      all = {std::min(all.low, part.low), std::max(all.high, part.high), all.flag | part.flag};
    }
    op->result[3 * end] = all.low;
    op->result[3 * end + 1] = all.high;
    op->result[3 * end + 2] = all.flag != 0;
  }
  return nullptr;
}

const char* dm_cpu_sort(const DmSort* op, const DmCpu* cpu) {
  if (!op->ordered) return op->loops ? dm::sort<true>(*op, *cpu) : dm::sort<false>(*op, *cpu);
  dm::compress(*op, *cpu);
  return nullptr;
}

const char* dm_cpu_weigh(const DmWeigh* op, const DmCpu* cpu) {
  op->real_bytes == 8 ? dm::weigh<double>(*op, *cpu) : dm::weigh<float>(*op, *cpu);
  return nullptr;
}

const char* dm_cpu_plan(const DmPlan* op, const DmCpu* cpu) {
  const int64_t edges = op->edges, slots = edges + op->loops, targets = op->targets;
  const int64_t rows = op->transposed ? op->sources : targets;
  int32_t *ptr = reinterpret_cast<int32_t*>(op->csr + 1), *index = ptr + rows + 1;
  int32_t *position = index + slots, *id = position + slots, *narrow = id + slots;
  float *weight = reinterpret_cast<float*>(narrow + 2 * slots), *factor = weight + slots;

  int64_t ends[6] = {0, edges - 1};
  const int64_t skipped = 2 - op->ends;
  if (skipped) std::iota(narrow, narrow + edges, 0);
  const DmNarrow copy = {op->edge_index,           op->value_bytes, op->ends,          edges,
                         narrow + skipped * edges, false,           ends + 3 * skipped};
  dm_cpu_narrow(&copy, cpu);
  const int from = op->flipped, to = !op->flipped;
  if (std::min(ends[0], ends[3]) < 0 || ends[3 * from + 1] >= op->sources ||
      ends[3 * to + 1] >= targets) {
    return "an index is out of range";
  }

  const int32_t *source = narrow + from * edges, *target = narrow + to * edges;
  const int32_t *row = op->transposed ? source : target, *node = op->transposed ? target : source;
  const DmSort sort = {row, node, rows, edges, op->loops, false, ptr, index, position, id};
  if (const char* error = dm_cpu_sort(&sort, cpu)) return error;

  DmCsr& csr = *op->csr = {};
  csr.ptr = ptr, csr.index = index, csr.position = position, csr.id_low = op->loops ? id : position;
  csr.rows = rows, csr.nodes = op->transposed ? targets : op->sources, csr.slots = slots;
  csr.transposed = op->transposed;
  if (!op->gcn && !op->mean) return nullptr;

  for (int64_t t = 0; t < targets; ++t) factor[t] = t < op->loops;
  for (int64_t e = 0; e < edges; ++e) factor[target[e]] += !op->loops || source[e] != target[e];
  for (int64_t t = 0; t < targets; ++t) {
    factor[t] = factor[t] == 0 ? 0 : 1 / (op->gcn ? std::sqrt(factor[t]) : factor[t]);
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int32_t s = ptr[r]; s < ptr[r + 1]; ++s) {
      const float of_target = factor[op->transposed ? index[s] : r];
      weight[s] = op->gcn ? of_target * factor[op->transposed ? r : index[s]] : of_target;
      if (op->gcn && op->mean) weight[s] *= of_target * of_target;
    }
  }
  csr.weight = weight;
  return nullptr;
}
