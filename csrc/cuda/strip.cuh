// A strip is what one thread works on: the columns of one block that lie in one head.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "../mask.h"

#define DM_DEVICE __device__ __forceinline__
#define DM_UNROLL _Pragma("unroll")

namespace dm {

constexpr int kBlock = 8;  // columns, which fill a 16-byte load in half precision

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The most blocks that one head touches. The heads' offsets within a block repeat after kBlock.
inline int strips_per_head(const DmMessages& m) {
  int64_t most = 0;
  for (int64_t head = 0; head < m.heads && head < kBlock; ++head) {
    const int64_t blocks = (head * m.head_width % kBlock + m.head_width + kBlock - 1) / kBlock;
    most = blocks > most ? blocks : most;
  }
  return int(most);
}

struct Strip {
  // An empty strip, past the heads or past its head's end, reads block 0 and owns no column.
  DM_DEVICE Strip(const DmMessages& m, int wanted_head, int number) {
    const int head_width = int(m.head_width);
    head = wanted_head < m.heads ? wanted_head : 0;
    column = (head * head_width / kBlock + number) * kBlock;
    begin = head * head_width - column;
    end = wanted_head < m.heads ? begin + head_width : 0;
    if (end <= 0) column = 0;
    readable = int(m.heads) * head_width - column;
  }

  DM_DEVICE bool owns(int c) const { return begin <= c && c < end; }
  DM_DEVICE bool leads_head() const { return owns(begin) && begin >= 0; }

  int head;
  int column;      // where the block starts in a row
  int begin, end;  // the head, counted from `column`
  int readable;    // the rest of the row, counted from `column`
};

// The mask's r for the columns of a strip's block.
struct Columns {
  DM_DEVICE Columns(const Mask& mask, const Strip& strip) {
    const uint32_t block = uint32_t(strip.column) / kBlock;
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) r[c] = mask.column(block * kBlock + c);
  }

  // Calls use(c) for each column of the block that an edge keeps.
  template <class Use>
  DM_DEVICE void for_kept(const EdgeMask& edge, Use use) const {
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) {
      if (edge.keeps(r[c])) use(c);
    }
  }

  uint32_t r[kBlock];
};

// A block of a row, as it is in memory. kAligned promises that every row starts on 16 bytes.
template <class T, bool kAligned>
struct alignas(16) Block {
  static constexpr int kPerVector = 16 / sizeof(T);

  // Columns past the row's end get arbitrary values.
  DM_DEVICE void load(const T* from, const Strip& strip) {
    DM_UNROLL
    for (int c = 0; c < kBlock; c += kAligned ? kPerVector : 1) {
      const bool in_row = c == 0 || c < strip.readable;
      if constexpr (kAligned) {
        const uint4 bits = __ldg(reinterpret_cast<const uint4*>(from + (in_row ? c : 0)));
        memcpy(static_cast<void*>(values + c), &bits, sizeof bits);
      } else {
        values[c] = in_row ? __ldg(from + c) : T{};
      }
    }
  }

  DM_DEVICE void store(T* to, const Strip& strip) const {
    DM_UNROLL
    for (int c = 0; c < kBlock; c += kPerVector) {
      if (kAligned && strip.owns(c) && strip.owns(c + kPerVector - 1)) {
        uint4 bits;
        memcpy(&bits, values + c, sizeof bits);
        *reinterpret_cast<uint4*>(to + c) = bits;
      } else {
        DM_UNROLL
        for (int i = c; i < c + kPerVector; ++i) {
          if (strip.owns(i)) to[i] = values[i];
        }
      }
    }
  }

  DM_DEVICE RealOf<T> operator[](int c) const { return RealOf<T>(values[c]); }

  T values[kBlock];
};

}  // namespace dm
