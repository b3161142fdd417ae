// The masked dot product of each message with its row of y. A power of two of a team's lanes share
// one head: each takes every so-manyth strip, and a butterfly of shuffles adds up their sums.
#include "launch.cuh"
#include "softmax.cuh"

namespace dm {

struct DotArguments {
  DmEdgeDot op;
  DmCuda cuda;
  Geometry geometry;
  int strips_per_head;
  int head_lanes;
};

// Adds one strip's products to `dot`, for the team's edges k to k + kInFlight.
template <class T, bool kAligned>
DM_DEVICE void multiply_strip(const DmEdgeDot& op, const Team<RealOf<T>>& team, const Strip& strip,
                              const Columns& columns, int k, RealOf<T> (&dot)[kInFlight]) {
  const DmMessages& m = op.messages;
  Block<T, kAligned> y, x[kInFlight];
  Block<int32_t, kAligned> winner = {};
  DM_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    x[i].load(block_of(static_cast<const T*>(m.x), team.key(k + i).node, m, strip), strip);
  }
  y.load(block_of(static_cast<const T*>(op.y), team.segment.row, m, strip), strip);
  if (m.mask.winner) winner.load(block_of(m.mask.winner, team.segment.row, m, strip), strip);
  DM_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int32_t position = m.mask.winner ? team.weight(k + i).position : 0;
    columns.for_kept(team.key(k + i).mask, [&](int c) {
      if (strip.owns(c) & (winner.values[c] == position)) dot[i] += x[i][c] * y[c];
    });
  }
}

template <class Real>
DM_DEVICE void write_dot(const DmEdgeDot& op, const Team<Real>& team, int k, int head, Real dot) {
  const DmMessages& m = op.messages;
  const DmSoftmax& softmax = op.softmax;
  const EdgeWeight<Real> edge = team.weight(k);
  if (edge.position < 0) return;
  if (dot != 0) dot *= edge.weight;  // a dropped message stays 0 under an infinite weight
  if (softmax.score_src) {
    const auto of_target = [&](const void* array) {
      return of_head<Real>(array, team.segment.row, head, m);
    };
    const Real sum =
        of_head<Real>(softmax.score_src, team.key(k).node, head, m) + of_target(softmax.score_dst);
    const Real alpha = exp_below(activate(sum, softmax), of_target(softmax.peak)) *
                       inverse(of_target(softmax.total));
    of_head<Real>(op.alpha, edge.position, head, m) = alpha;
    dot = slope(sum, softmax) * alpha * (dot - of_target(op.delta));
  }
  of_head<Real>(op.out, edge.position, head, m) = dot;
}

// Unaligned rows take one address and one predicate for each column, so they get more registers.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarp, kAligned ? kFewestBlocks<T> : 1)
    edge_dot_kernel(const __grid_constant__ DotArguments arguments) {
  using Real = RealOf<T>;
  const DmEdgeDot& op = arguments.op;
  const DmMessages& m = op.messages;
  Team<Real> team(m, arguments.cuda, arguments.geometry);
  const int head_lanes = arguments.head_lanes, head_lane = team.lane % head_lanes;
  const int head = (team.tile * arguments.geometry.lanes + team.lane) / head_lanes;
  const Columns first_columns(team.mask, Strip(m, head, head_lane));

  while (team.take_segment()) {
    while (team.advance()) {
      // Every lane of the warp takes every turn, because they all take part in the shuffles.
      for (int k = 0; __any_sync(kAllLanes, k < team.edges); k += kInFlight) {
        const bool working = k < team.edges && head < m.heads;
        Real dot[kInFlight] = {};
        for (int s = head_lane; working && s < arguments.strips_per_head; s += head_lanes) {
          const Strip strip(m, head, s);
          // A lane has a second strip only in a head of more than 256 columns.
          const Columns columns = s == head_lane ? first_columns : Columns(team.mask, strip);
          multiply_strip<T, kAligned>(op, team, strip, columns, k, dot);
        }
        for (int distance = head_lanes / 2; distance > 0; distance /= 2) {
          DM_UNROLL
          for (int i = 0; i < kInFlight; ++i)
            dot[i] += __shfl_xor_sync(kAllLanes, dot[i], distance);
        }
        for (int i = head_lane; working && i < kInFlight; i += head_lanes) {
          Real mine = dot[0];  // selected, because a run-time index would move `dot` to memory
          DM_UNROLL
          for (int other = 1; other < kInFlight; ++other) mine = i == other ? dot[other] : mine;
          write_dot(op, team, k + i, head, mine);
        }
      }
    }
  }
}

template <class T, bool kAligned>
cudaError_t edge_dot(const DmEdgeDot& op, const DmCuda& cuda) {
  const int per_head = strips_per_head(op.messages), head_lanes = lanes_per_head(per_head, cuda);
  const Geometry geometry = Geometry::of_heads(int(op.messages.heads), head_lanes, cuda);
  return launch(edge_dot_kernel<T, kAligned>,
                DotArguments{op, cuda, geometry, per_head, head_lanes}, geometry.warps(),
                geometry.shared_bytes<RealOf<T>>(cuda), cuda);
}

}  // namespace dm

const char* dm_cuda_edge_dot(const DmEdgeDot* op, const DmCuda* cuda) {
  const DmMessages& m = op->messages;
  return dm::on_device(cuda->device, [&] {
    return dm::dispatch(m, *cuda, {m.x, m.mask.winner, op->y}, [&](auto zero, auto aligned) {
      return dm::edge_dot<decltype(zero), aligned()>(*op, *cuda);
    });
  });
}
