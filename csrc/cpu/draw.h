// The mask of docs/mask.md, with one edge in each lane.
//
// A counter is (id low, id high, block, step). Until the third round, each of Philox's products
// depends on the edge or on the block but not on both, so those are computed once for each, and a
// call pays for eight rounds of the ten.
#pragma once

#include "../philox.h"
#include "schedule.h"
#include "simd.h"

namespace dm {
namespace {

class Philox {
 public:
  static constexpr int kPauses = kPhiloxRounds - 2;

  // A threshold for each lane, in the form that draw() compares with.
  using Limit = Vec<int16_t>;

  // What a vector of edges brings to each of its calls.
  struct Edges {
    Words id_high;
    Words word0, word1, word2;  // after two rounds, but for what the block adds
    Limit limit;
  };

  // One element of any message in each lane.
  struct Element {
    Words id_low, id_high, column;
  };

  // A threshold of 65536 does not fit, and counts as 65535.
  static DM_INLINE Limit limit(Vec<int32_t> threshold) {
    const Words capped = Words(min(threshold, splat(kDraws - 1)));
    return Limit((capped | capped << 16) ^ kBias);
  }

  // Prepares the calls for `blocks` blocks from `first_block` on.
  Philox(const DmMask& mask, uint32_t first_block, int blocks) : step_(uint32_t(mask.step)) {
    const uint64_t seed = mask.seed_at ? *mask.seed_at : mask.seed;
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      const uint32_t bias = round == kPhiloxRounds - 1 ? kBias : 0;
      keys_[round][0] = splat((uint32_t(seed) + round * kPhiloxKeyStep0) ^ bias);
      keys_[round][1] = splat((uint32_t(seed >> 32) + round * kPhiloxKeyStep1) ^ bias);
    }
    for (int b = 0; b < blocks; ++b) {
      const uint64_t first = uint64_t{first_block + b} * kPhiloxMultiplier1;
      const uint32_t word0 = uint32_t(first >> 32) ^ uint32_t(seed);
      const uint64_t second = uint64_t{word0} * kPhiloxMultiplier0;
      blocks_[b] = {word0, uint32_t(first), uint32_t(second >> 32), uint32_t(second)};
    }
  }

  DM_INLINE Edges start(Words id_low, Words id_high, Limit limit) const {
    const Product first = multiply(id_low, kPhiloxMultiplier0);
    const Product second = multiply(first.high ^ step_ ^ keys_[0][1], kPhiloxMultiplier1);
    return {reorder(id_high), second.high ^ keys_[1][0], second.low, first.low ^ keys_[1][1],
            limit};
  }

  // One call for each lane. Sets bit c of the lane if the block's column c draws below the
  // threshold. Without `long_ids`, every id's high word is zero.
  // Calls meanwhile() kPauses times, spread evenly through the arithmetic.
  template <class Meanwhile>
  DM_INLINE void draw(const Edges (&edges)[kPhiloxChains], bool long_ids, int block,
                      Words (&dropped)[kPhiloxChains], Meanwhile& meanwhile) const {
    const Block& b = blocks_[block];
    // Words 1 and 3 stay reordered against words 0 and 2, to meet multiply()'s high halves.
    Words c[kPhiloxChains][4];
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      const Product second = __builtin_expect(long_ids, 0)
                                 ? multiply(edges[i].id_high ^ b.word0, kPhiloxMultiplier0)
                                 : Product{splat(b.high), splat(b.low)};
      c[i][0] = edges[i].word0 ^ b.word1;
      c[i][1] = edges[i].word1;
      c[i][2] = edges[i].word2 ^ second.high;
      c[i][3] = second.low;
    }
    DM_UNROLL
    for (int round = 2; round < kPhiloxRounds; ++round) {
      mix(c, round);
      meanwhile();
    }
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      const Words words[] = {c[i][0], reorder(c[i][1]) ^ kBias, c[i][2], reorder(c[i][3]) ^ kBias};
      Words pairs = {};  // even columns in the low half, odd ones in the high half
      DM_UNROLL
      for (int k = 0; k < 4; ++k) {
        pairs |= Words(Limit(words[k]) < edges[i].limit ? Limit(splat(0x20001u << 2 * k)) : 0);
      }
      dropped[i] = (pairs | pairs >> 16) & 0xFF;
    }
  }

  // A whole call for each lane, of which it takes one draw.
  DM_INLINE void draw_elements(const Element (&elements)[kPhiloxChains],
                               Words (&draws)[kPhiloxChains]) const {
    Words c[kPhiloxChains][4];
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      c[i][0] = elements[i].id_low;
      c[i][1] = reorder(elements[i].id_high);
      c[i][2] = elements[i].column / kBlock;
      c[i][3] = splat(step_);
    }
    DM_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round) mix(c, round);
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      const Words column = elements[i].column;
      const Words even = (column & 4 ? c[i][2] : c[i][0]) ^ kBias;
      const Words odd = column & 4 ? reorder(c[i][3]) : reorder(c[i][1]);
      const Words word = column & 2 ? odd : even;
      draws[i] = column & 1 ? word >> 16 : word & 0xFFFF;
    }
  }

 private:
  DM_INLINE void mix(Words (&c)[kPhiloxChains][4], int round) const {
    DM_UNROLL
    for (int i = 0; i < kPhiloxChains; ++i) {
      const Product p0 = multiply(c[i][0], kPhiloxMultiplier0);
      const Product p1 = multiply(c[i][2], kPhiloxMultiplier1);
      c[i][0] = xor3(p1.high, c[i][1], keys_[round][0]);
      c[i][1] = p1.low;
      c[i][2] = xor3(p0.high, c[i][3], keys_[round][1]);
      c[i][3] = p0.low;
    }
  }

  // Makes a signed comparison of 16 bits an unsigned one. The last keys add it for free.
  static constexpr uint32_t kBias = 0x80008000;

  struct Block {
    uint32_t word0, word1;  // after one round
    uint32_t high, low;     // the second round's product of word0
  };

  const uint32_t step_;
  Words keys_[kPhiloxRounds][2];
  Block blocks_[kPanelColumns / kBlock];
};

}  // namespace
}  // namespace dm
