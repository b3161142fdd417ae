// The mask of docs/mask.md, for the CPU and for CUDA. An edge has the random words a and b, a
// column has r, and their element draws the top 16 bits of a * r + b.
#pragma once

#include "dropmessage.h"

// Always inlined, or the linker could hand the AVX-512 copy of a function to the baseline.
#ifdef __CUDACC__
#define DM_MASK __device__ __forceinline__
#else
#define DM_MASK inline __attribute__((always_inline))
#endif

namespace dm {

constexpr int32_t kDraws = 1 << 16;  // values of a draw; as a threshold, it drops everything

constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;
constexpr uint64_t kMultiplier0 = 0xBF58476D1CE4E5B9, kMultiplier1 = 0x94D049BB133111EB;

// Output n of SplitMix64: Steele et al., "Fast splittable pseudorandom number generators", 2014.
DM_MASK uint64_t splitmix(uint64_t seed, uint64_t n) {
  uint64_t z = seed + kGamma + n * kGamma;
  z = (z ^ z >> 30) * kMultiplier0;
  z = (z ^ z >> 27) * kMultiplier1;
  return z ^ z >> 31;
}

// Which columns one edge keeps. Every mode and rate ends in these three words.
//
// `limit` is the largest a * r + b that is dropped, so the draw needs no extraction. It and b have
// their top bit flipped, because SSE2 and AVX2 compare only signed words.
struct EdgeMask {
  DM_MASK bool keeps(uint32_t r) const { return int32_t(a * r + b) > limit; }

  static DM_MASK EdgeMask all() { return {0, INT32_MAX, 0}; }
  static DM_MASK EdgeMask none() { return {0, 0, INT32_MAX}; }

  uint32_t a, b;
  int32_t limit;
};

class Mask {
 public:
  DM_MASK explicit Mask(const DmMask& mask)
      : key(splitmix(splitmix(mask.seed_at ? *mask.seed_at : mask.seed, 0), mask.step)),
        a_bits_(mask.per_column ? ~0u : 0) {}

  // The r of a column. Two neighbours come from one output, which compilers make once.
  DM_MASK uint32_t column(uint32_t c) const {
    return uint32_t(splitmix(~key, c / 2) >> c % 2 * 32);
  }

  DM_MASK EdgeMask edge(int64_t id, int32_t threshold) const {
    const uint64_t both = words(splitmix(key, id), threshold);
    return {uint32_t(both), uint32_t(both >> 32), limit(threshold)};
  }

  // Turns an edge's output of SplitMix64, or a vector of them, into a in the low half and b in the
  // high one. No limit lies below a draw of 0, so under a threshold of 0 every draw is the largest.
  template <class Word>
  DM_MASK Word words(Word output, int32_t threshold) const {
    const uint64_t drawn = threshold ? join(a_bits_ & ~1u, ~0u) : 0;
    const uint64_t flipped = threshold ? join(a_bits_ & 1, kTop) : join(0, ~kTop);
    return (output & drawn) ^ flipped;
  }

  static DM_MASK int32_t limit(int32_t threshold) {
    return threshold ? int32_t(((uint32_t(threshold) << 16) - 1) ^ kTop) : 0;
  }

  const uint64_t key;

 private:
  static constexpr uint32_t kTop = 1u << 31;

  static DM_MASK uint64_t join(uint32_t a, uint64_t b) { return a | b << 32; }

  const uint32_t a_bits_;  // all, or none where one draw decides for a whole message
};

DM_MASK int64_t id_of(const DmCsr& csr, int64_t slot) {
  const int32_t low = csr.id_low[slot];
  return csr.id_high ? int64_t(uint64_t(csr.id_high[slot]) << 32 | uint32_t(low)) : low;
}

// What a kept element is multiplied by.
template <class Real>
DM_MASK Real scale_of(int32_t threshold) {
  return Real(kDraws) / Real(threshold < kDraws ? kDraws - threshold : 1);
}

}  // namespace dm
