// Requests for memory ahead of its use.
#pragma once

#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

constexpr int kCacheLine = 64;
constexpr int kPrefetchEdges = 32;  // how far ahead rows are requested
constexpr int kMostAhead = 64;      // the same for rows of one line, which pass more quickly

// Requests kCount elements for the L2 cache. It can wait for far more lines at once than L1 can.
template <int kCount = 1, class E>
DM_INLINE void prefetch(const E* from) {
  DM_UNROLL
  for (unsigned at = 0; at < kCount * sizeof(E); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(from) + at, 0, 2);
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

// Requests the cache lines of kDrawEdges rows. Their first lines go in a burst, so that their walks
// of the page table overlap. The others are dealt out in equal shares, so that none has to wait.
template <class T>
class RowLines {
 public:
  // The rows have `columns` elements, and start a multiple of `width` after `first`.
  RowLines(const T* first, int64_t width, int columns, int shares) : wanted_(shares > 0) {
    if (!wanted_) return;
    const uintptr_t starts = uintptr_t(first) | width * sizeof(T) | kCacheLine;
    const int last = last_touched<T>(columns) * sizeof(T), alignment = starts & -starts;
    const int later_lines = (kCacheLine - alignment + last) / kCacheLine;
    share_ = ceil_div(later_lines * kDrawEdges, shares);
    Line* next = lines_;
    for (int e = 0; e < kDrawEdges; ++e) {
      for (int line = 1; line <= later_lines; ++line) {
        *next++ = {uint16_t(e), uint16_t(min(line * kCacheLine, last))};
      }
    }
    for (; next < lines_ + share_ * shares; ++next) *next = next[-1];
  }

  // Requests the first lines, and returns a function that requests the next share with each call.
  DM_INLINE auto request(const T* const* rows) const {
    if (wanted_) {
      DM_UNROLL
      for (int e = 0; e < kDrawEdges; ++e) prefetch(rows[e]);
    }
    return [rows, next = lines_, share = share_]() mutable {
      for (const Line* end = next + share; next < end; ++next) {
        prefetch(reinterpret_cast<const char*>(rows[next->edge]) + next->byte);
      }
    };
  }

 private:
  struct Line {
    uint16_t edge, byte;
  };
  static constexpr int kMostLines = kDrawEdges * kPanelColumns * sizeof(T) / kCacheLine;

  const bool wanted_;
  int share_ = 0;
  Line lines_[kMostLines + kPanelColumns];  // to be equal, each share may repeat one line
};

}  // namespace
}  // namespace dm
