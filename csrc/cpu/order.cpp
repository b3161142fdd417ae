// Orders a graph's rows by community, through label propagation (Raghavan et al. 2007).
//
// In each round, a row takes the label that most of its nodes have. Communities grow from round to
// round, so a stable sort by each round's labels leaves the small ones together within the large.
#include <algorithm>
#include <numeric>
#include <utility>

#include "parallel.h"

namespace dm {
namespace {

constexpr int kRounds = 5;
constexpr int kVoters = 32;  // of a longer row, so many nodes are asked

// A node counts as cached until `cached` others have been missed since its last use.
int64_t count_misses(const DmOrder& op, int32_t* used_at) {
  std::fill(used_at, used_at + op.nodes, -int32_t(op.cached));
  int64_t misses = 0;
  for (int64_t i = 0; i < op.rows; ++i) {
    for (int32_t s = op.ptr[op.order[i]], end = op.ptr[op.order[i] + 1]; s < end; ++s) {
      int32_t& used = used_at[op.index[s]];
      misses += misses - used >= op.cached;
      used = int32_t(misses);
    }
  }
  return misses;
}

// Takes `votes` zeroed, and leaves it so.
void propagate(const DmOrder& op, int32_t* label, uint8_t* votes) {
  for (int64_t row = 0; row < op.rows; ++row) {
    const int32_t* nodes = op.index + op.ptr[row];
    const int32_t degree = op.ptr[row + 1] - op.ptr[row], voters = std::min(degree, kVoters);
    const int32_t stride = std::max(degree / kVoters, 1);
    int32_t cast[kVoters];
    uint64_t best = 0;
    for (int i = 0; i < voters; ++i) cast[i] = label[nodes[i * stride]];
    for (int i = 0; i < voters; ++i) {
      // A hash breaks ties, or else one label would flood the graph.
      const uint64_t tie = (uint32_t(cast[i] ^ row) * 0x9E3779B9u) >> 8;
      best = std::max(best, uint64_t{++votes[cast[i]]} << 56 | tie << 32 | uint32_t(cast[i]));
    }
    for (int i = 0; i < voters; ++i) votes[cast[i]] = 0;
    if (voters) label[row] = int32_t(best);
  }
}

// A stable counting sort of the order by its rows' labels.
void sort_by_label(const DmOrder& op, const int32_t* label, int64_t labels, int32_t* start,
                   int32_t* before) {
  std::fill(start, start + labels, 0);
  for (int64_t row = 0; row < op.rows; ++row) ++start[label[row]];
  std::exclusive_scan(start, start + labels, start, 0);
  std::copy(op.order, op.order + op.rows, before);
  for (int64_t i = 0; i < op.rows; ++i) op.order[start[label[before[i]]]++] = before[i];
}

}  // namespace
}  // namespace dm

const char* dm_cpu_order(const DmOrder* op, const DmCpu*) {
  using namespace dm;
  const int64_t labels = std::max(op->rows, op->nodes);
  const Scratch<int32_t> label(labels), counts(labels), before(op->rows);
  const Scratch<uint8_t> votes(labels, kZeroed);
  if (!label.data || !counts.data || !before.data || !votes.data) return kOutOfMemory;

  std::iota(label.data, label.data + labels, 0);
  std::iota(op->order, op->order + op->rows, 0);
  op->misses[0] = count_misses(*op, counts.data);
  for (int round = 0; round < kRounds; ++round) {
    propagate(*op, label.data, votes.data);
    sort_by_label(*op, label.data, labels, counts.data, before.data);
  }
  op->misses[1] = count_misses(*op, counts.data);
  return nullptr;
}
