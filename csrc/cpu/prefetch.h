// Requests for memory ahead of its use.
#pragma once

#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

constexpr int kCacheLine = 64;
constexpr int kMostAhead = 96;

// How many edges before its use a row is requested. Narrower rows pass more quickly.
constexpr int edges_ahead(size_t row_bytes) {
  if (row_bytes <= kCacheLine) return kMostAhead;
  return row_bytes <= 4 * kCacheLine ? 48 : 24;
}

// Requests kCount elements for the L1 cache.
template <int kCount = 1, class E>
DM_INLINE void prefetch(const E* from) {
  DM_UNROLL
  for (unsigned at = 0; at < kCount * sizeof(E); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(from) + at);
  }
}

// The last column that the loads of `columns` columns touch.
template <class T>
constexpr int last_touched(int columns) {
  constexpr int kUnit = min<int>(kLanes<RealOf<T>>, kLastLoadBytes / sizeof(T));
  return ceil_div(columns, kUnit) * kUnit - 1;
}

template <class T>
DM_INLINE void prefetch_row(const T* row, int columns) {
  const int last = last_touched<T>(columns);
  for (int c = 0; c < last; c += kCacheLine / sizeof(T)) prefetch(row + c);
  prefetch(row + last);
}

// Requests the rows of an array that the next batch's slots pick, up to two lines of each.
template <class E>
DM_INLINE void prefetch_next(const DmCsr& csr, const Batch& batch, const int32_t* picks,
                             const E* array, int64_t width) {
  const int64_t first = int64_t{batch.slot} + batch.edges;
  const int64_t last = min<int64_t>(width - 1, kCacheLine / sizeof(E));
  for (int64_t slot = first, end = min(first + batch.edges, csr.slots); slot < end; ++slot) {
    prefetch(array + picks[slot] * width);
    prefetch(array + picks[slot] * width + last);
  }
}

}  // namespace
}  // namespace dm
