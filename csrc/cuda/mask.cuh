// The mask: one Philox call gives the draws of a block.
#pragma once

#include "strip.cuh"

namespace dm {

struct Draws {
  // Whether column c's draw reaches a threshold, which is given as `limit` = threshold << 16.
  // The bits below a draw cannot change the comparison, so the high half needs no extraction.
  DM_DEVICE bool reaches(int c, uint32_t limit) const {
    return (c % 2 ? words[c / 2] : words[c / 2] << 16) >= limit;
  }

  uint32_t words[4];
};

class Philox {
 public:
  DM_DEVICE explicit Philox(const DmMask& mask)
      : seed_(mask.seed_at ? *mask.seed_at : mask.seed), step_(uint32_t(mask.step)) {}

  DM_DEVICE Draws operator()(uint32_t id_low, uint32_t id_high, uint32_t block) const {
    uint32_t c0 = id_low, c1 = id_high, c2 = block, c3 = step_;
    DM_UNROLL
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      // ptxas fuses each pair into one wide multiply. A 64-bit product costs an addition more.
      const uint32_t high0 = __umulhi(c0, kPhiloxMultiplier0), low0 = c0 * kPhiloxMultiplier0;
      const uint32_t high1 = __umulhi(c2, kPhiloxMultiplier1), low1 = c2 * kPhiloxMultiplier1;
      c0 = high1 ^ c1 ^ (uint32_t(seed_) + round * kPhiloxKeyStep0);
      c2 = high0 ^ c3 ^ (uint32_t(seed_ >> 32) + round * kPhiloxKeyStep1);
      c1 = low1;
      c3 = low0;
    }
    return {{c0, c1, c2, c3}};
  }

 private:
  const uint64_t seed_;
  const uint32_t step_;
};

}  // namespace dm
