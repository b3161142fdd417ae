// A team is the lanes of one warp that share a segment. Narrow rows put several teams in a warp.
//
// A team's lanes each prepare a different edge, and pass them to the others through shared memory.
// Every option of the mask and the weights ends there, so it costs the hot loop nothing.
// In a large graph a team takes several segments in turn, so its lanes' r serve many rows.
#pragma once

#include <algorithm>

#include "strip.cuh"

namespace dm {

constexpr int kWarp = 32;
constexpr int kMostWarps = 8;  // in a block
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kInFlight = 4;  // edges whose rows are loaded before the first is used

// Per multiprocessor. Left to choose its own occupancy, ptxas spills to reach it.
template <class T>
constexpr int kFewestBlocks = sizeof(T) == 8 ? 1 : 2;

extern __shared__ uint4 shared_memory[];

struct alignas(16) EdgeKey {
  int32_t node;
  EdgeMask mask;  // none() in padding
};

template <class Real>
struct alignas(2 * sizeof(Real)) EdgeWeight {
  Real weight;       // with the scale, but without a weight that differs by head
  int32_t position;  // -1 in padding
};

// How segments and columns map to threads.
struct Geometry {
  Geometry(int team_lanes, int column_tiles, const DmCuda& cuda)
      : lanes(team_lanes),
        teams(kWarp / lanes),
        tiles(column_tiles),
        depth((lanes + kInFlight - 1) / kInFlight * kInFlight),
        groups(std::min((cuda.segment_count + teams - 1) / teams,
                        (cuda.most_warps + tiles - 1) / tiles)) {}

  // One lane for each strip of a row.
  static Geometry of_strips(int strips, const DmCuda& cuda) {
    const int tiles = int((strips + cuda.lanes - 1) / cuda.lanes);
    return {(strips + tiles - 1) / tiles, tiles, cuda};
  }

  // `head_lanes` lanes for each head, all in one team.
  static Geometry of_heads(int heads, int head_lanes, const DmCuda& cuda) {
    const int most_heads = int(cuda.lanes) / head_lanes;
    const int tiles = (heads + most_heads - 1) / most_heads;
    return {(heads + tiles - 1) / tiles * head_lanes, tiles, cuda};
  }

  int64_t warps() const { return groups * tiles; }

  template <class Real>
  size_t shared_bytes(const DmCuda& cuda) const {
    return size_t(cuda.warps) * teams * depth * (sizeof(EdgeKey) + sizeof(EdgeWeight<Real>));
  }

  int lanes;       // in a team
  int teams;       // in a warp
  int tiles;       // warps that cover a row's columns
  int depth;       // edges that a team prepares at a time
  int64_t groups;  // of `tiles` warps, in the grid
};

// The power of two of a team's lanes that share the strips of one head.
inline int lanes_per_head(int strips, const DmCuda& cuda) {
  int lanes = 1;
  while (lanes < strips && 2 * lanes <= cuda.lanes) lanes *= 2;
  return lanes;
}

template <class Real>
class Team {
 public:
  DM_DEVICE Team(const DmMessages& m, const DmCuda& cuda, const Geometry& geometry)
      : mask(m.mask), m_(m), cuda_(cuda), geometry_(geometry) {
    const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;
    const int team = threadIdx.x % kWarp / geometry.lanes;
    const uint32_t warp_in_grid = blockIdx.x * warps + warp, group = warp_in_grid / geometry.tiles;
    lane = threadIdx.x % kWarp % geometry.lanes;
    tile = warp_in_grid % geometry.tiles;
    const bool employed = team < geometry.teams && group < geometry.groups;
    next_ = employed ? int64_t{group} * geometry.teams + team : cuda.segment_count;

    // Edge k of neighbouring teams is adjacent, so that they read it without a bank conflict.
    const int per_warp = geometry.teams * geometry.depth;
    const int first = warp * per_warp + (employed ? team : 0);
    keys_ = reinterpret_cast<EdgeKey*>(shared_memory) + first;
    weights_ = reinterpret_cast<EdgeWeight<Real>*>(shared_memory + warps * per_warp) + first;
  }

  // Takes the next segment. The whole warp must call this. Returns false once it has none left.
  DM_DEVICE bool take_segment() {
    // Threads without a segment stay, with no edges, because the warp's collectives need them.
    active = next_ < cuda_.segment_count;
    segment = active ? cuda_.segments[next_] : DmSegment{0, 0, 0, -1};
    next_ += geometry_.groups * geometry_.teams;
    unprepared_ = segment.end - segment.begin;
    return __any_sync(kAllLanes, active);
  }

  // Prepares the next edges, padded to a multiple of kInFlight. The whole warp must call this.
  // Returns false once none of its teams has any left.
  DM_DEVICE bool advance() {
    if (!__any_sync(kAllLanes, unprepared_ > 0)) return false;
    __syncwarp();  // the last edges have been read
    const int count = unprepared_ < geometry_.depth ? unprepared_ : geometry_.depth;
    edges = (count + kInFlight - 1) / kInFlight * kInFlight;
    for (int k = lane; k < edges; k += geometry_.lanes) {
      EdgeKey key = {0, EdgeMask::none()};
      EdgeWeight<Real> weight = {0, -1};
      if (k < count) prepare(segment.end - unprepared_ + k, key, weight);
      keys_[k * geometry_.teams] = key;
      weights_[k * geometry_.teams] = weight;
    }
    unprepared_ -= count;
    __syncwarp();
    return true;
  }

  DM_DEVICE EdgeKey key(int k) const { return keys_[k * geometry_.teams]; }
  DM_DEVICE EdgeWeight<Real> weight(int k) const { return weights_[k * geometry_.teams]; }

  const Mask mask;
  DmSegment segment;
  bool active;
  int lane, tile;
  int edges = 0;  // prepared by the last advance()

 private:
  DM_DEVICE void prepare(int32_t slot, EdgeKey& key, EdgeWeight<Real>& to) const {
    key.node = __ldg(m_.csr.index + slot);
    key.mask = EdgeMask::all();
    to = {1, __ldg(m_.csr.position + slot)};
    if (m_.csr.weight) to.weight = __ldg(static_cast<const Real*>(m_.csr.weight) + slot);
    if (m_.edge_weight && m_.weight_heads == 1) {
      to.weight *= __ldg(static_cast<const Real*>(m_.edge_weight) + to.position);
    }
    if (!m_.mask.drops) return;

    const int32_t source = m_.csr.transposed ? segment.row : key.node;
    const int32_t threshold = m_.mask.thresholds
                                  ? __ldg(m_.mask.thresholds + source * m_.mask.threshold_stride)
                                  : int32_t(m_.mask.threshold);
    key.mask = mask.edge(id_of(m_.csr, slot), threshold);
    to.weight *= scale_of<Real>(threshold);
  }

  const DmMessages& m_;
  const DmCuda& cuda_;
  const Geometry& geometry_;
  EdgeKey* keys_;
  EdgeWeight<Real>* weights_;
  int64_t next_;  // segment
  int unprepared_;
};

// The row of a matrix [nodes, width] at a strip's block. Counting bytes makes it one wide multiply.
template <class T>
DM_DEVICE T* block_of(T* matrix, int32_t node, const DmMessages& m, const Strip& strip) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const uint32_t row_bytes = uint32_t(m.heads) * uint32_t(m.head_width) * uint32_t(sizeof(T));
  Byte* first = reinterpret_cast<Byte*>(matrix + strip.column);
  return reinterpret_cast<T*>(first + uint64_t{uint32_t(node)} * row_bytes);
}

}  // namespace dm
