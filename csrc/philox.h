// The constants of the mask, which docs/mask.md defines. Philox4x32-10 is from Salmon et al.,
// "Parallel random numbers: as easy as 1, 2, 3", SC 2011.
#pragma once

#include <stdint.h>

namespace dm {

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53;
constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

constexpr int kBlock = 8;            // columns served by one Philox call
constexpr int32_t kDraws = 1 << 16;  // values of a draw; as a threshold, it drops everything

}  // namespace dm
