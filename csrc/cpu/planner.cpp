// Validates and sorts edges.
#include <algorithm>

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
  int64_t low = INT64_MAX, high = INT64_MIN, differs = 0;
};

template <class Index>
Summary narrow(const DmNarrow& op, int64_t begin, int64_t end) {
  const Index* values = static_cast<const Index*>(op.values);
  int32_t* narrow = op.narrow;
  Summary summary;
  if (op.compare) {
    for (int64_t i = begin; i < end; ++i) summary.differs |= values[i] ^ narrow[i];
    return summary;
  }
  for (int64_t i = begin; i < end; ++i) {
    summary.low = std::min<int64_t>(summary.low, values[i]);
    summary.high = std::max<int64_t>(summary.high, values[i]);
    narrow[i] = int32_t(values[i]);
  }
  return summary;
}

}  // namespace
}  // namespace dm

const char* dm_cpu_narrow(const DmNarrow* op, const DmCpu* cpu) {
  using namespace dm;
  constexpr int kMostParts = 64;
  const Parts parts(op->count, kMostParts);
  Summary summaries[kMostParts];
  parallel_for(*cpu, parts.count, [&](int64_t part) {
    const auto run = op->value_bytes == 8 ? narrow<int64_t> : narrow<int32_t>;
    summaries[part] = run(*op, parts.start(part), parts.start(part + 1));
  });
  Summary all;
  for (const Summary& part : summaries) {
    all = {std::min(all.low, part.low), std::max(all.high, part.high), all.differs | part.differs};
  }
  op->result[0] = all.low;
  op->result[1] = all.high;
  op->result[2] = all.differs != 0;
  return nullptr;
}

const char* dm_cpu_sort(const DmSort* op, const DmCpu* cpu) {
  using namespace dm;
  const int64_t rows = op->rows;
  // Each part of the edges has its own counters. Together they are no larger than the edges.
  const Parts parts(op->slots, std::clamp<int64_t>(op->slots / (rows + 1), 1, cpu->threads));
  const Scratch<int32_t> counters(parts.count * rows);
  if (!counters.data) return kOutOfMemory;
  dm_cpu_advise_huge_pages(counters.data, parts.count * rows * sizeof(int32_t));
  const int32_t *row = op->row, *node = op->node;

  parallel_for(*cpu, parts.count, [&](int64_t part) {
    int32_t* count = counters.data + part * rows;
    std::fill_n(count, rows, 0);
    for (int64_t e = parts.start(part), end = parts.start(part + 1); e < end; ++e) ++count[row[e]];
  });

  int32_t slot = 0;
  for (int64_t r = 0; r < rows; ++r) {
    op->ptr[r] = slot;
    for (int64_t part = 0; part < parts.count; ++part) {
      int32_t& counter = counters.data[part * rows + r];
      const int32_t count = counter;
      counter = slot;
      slot += count;
    }
  }
  op->ptr[rows] = slot;

  int32_t *position = op->position, *index = op->index;
  parallel_for(*cpu, parts.count, [&](int64_t part) {
    int32_t* next = counters.data + part * rows;
    for (int64_t e = parts.start(part), end = parts.start(part + 1); e < end; ++e) {
      position[next[row[e]]++] = int32_t(e);
    }
  });

  // Scattered reads overlap better than a second stream of scattered writes.
  const Parts slots(op->slots, 4 * cpu->threads);
  parallel_for(*cpu, slots.count, [&](int64_t part) {
    for (int64_t s = slots.start(part), end = slots.start(part + 1); s < end; ++s) {
      index[s] = node[position[s]];
    }
  });
  return nullptr;
}
