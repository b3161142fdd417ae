// Messages that are a sum of terms behind a gate. Sums and messages take one lane for each strip,
// as in gather_reduce.cu, and dot products several lanes for each head, as in edge_dot.cu.
#include "launch.cuh"
#include "softmax.cuh"

namespace dm {

struct GatedArguments {
  DmGated op;
  DmCuda cuda;
  Geometry geometry;
  int strips_per_head;
  int head_lanes;  // for dot products
};

// One strip of one edge's message.
template <class T, bool kAligned>
class GatedStrip {
 public:
  using Real = RealOf<T>;

  DM_DEVICE GatedStrip(const DmGated& op, const Team<Real>& team, const Strip& strip, int k)
      : op_(op),
        team_(team),
        strip_(strip),
        key_(team.key(k)),
        position_(team.weight(k).position) {}

  DM_DEVICE void add_up(const DmTerms& terms, Real (&sum)[kBlock]) const {
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) sum[c] = 0;
    add(terms.node, key_.node, sum);
    add(terms.row, team_.segment.row, sum);
    add(terms.edge, position_, sum);
  }

  // Calls use(c, the gated value) for each column that the edge keeps.
  template <class Use>
  DM_DEVICE void for_kept(const Columns& columns, Use use) const {
    Real value[kBlock], gate[kBlock];
    add_up(op_.value, value);
    add_up(op_.gate, gate);
    const auto open = [&](int c) {
      // Like a ReLU, a shut gate turns an infinite value into 0, and lets NaN through.
      const Real factor = gate[c] > 0 ? Real(op_.above) : Real(op_.below);
      use(c, factor == 0 && value[c] == value[c] ? 0 : factor * value[c]);
    };
    columns.for_kept(key_.mask, open);
  }

 private:
  DM_DEVICE void add(const void* matrix, int32_t row, Real (&sum)[kBlock]) const {
    if (!matrix) return;
    Block<T, kAligned> block;
    block.load(block_of(static_cast<const T*>(matrix), row, op_.messages, strip_), strip_);
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) sum[c] += block[c];
  }

  const DmGated& op_;
  const Team<Real>& team_;
  const Strip& strip_;
  const EdgeKey key_;
  const int32_t position_;
};

template <class To, bool kAligned, class Real>
DM_DEVICE void store_strip(void* matrix, int32_t row, const DmMessages& m, const Strip& strip,
                           const Real (&values)[kBlock]) {
  Block<To, kAligned> block;
  DM_UNROLL
  for (int c = 0; c < kBlock; ++c) block.values[c] = To(values[c]);
  block.store(block_of(static_cast<To*>(matrix), row, m, strip), strip);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    gated_sum_kernel(const __grid_constant__ GatedArguments arguments) {
  using Real = RealOf<T>;
  const DmGated& op = arguments.op;
  const DmMessages& m = op.messages;
  Team<Real> team(m, arguments.cuda, arguments.geometry);
  const int number = team.tile * arguments.geometry.lanes + team.lane;
  const Strip strip(m, number / arguments.strips_per_head, number % arguments.strips_per_head);
  const Columns columns(team.mask, strip);

  while (team.take_segment()) {
    Real sum[kBlock] = {};
    while (team.advance()) {
      _Pragma("unroll 1") for (int k = 0; k < team.edges; ++k) {
        EdgeWeight<Real> edge = team.weight(k);
        if (edge.position < 0) break;
        if (m.weight_heads > 1) {
          edge.weight *= of_head<Real>(m.edge_weight, edge.position, strip.head, m);
        }
        GatedStrip<T, kAligned>(op, team, strip, k).for_kept(columns, [&](int c, Real value) {
          sum[c] += edge.weight * value;
        });
        if (op.to != DM_TO_EDGES) continue;
        store_strip<T, kAligned>(op.out, edge.position, m, strip, sum);
        DM_UNROLL
        for (int c = 0; c < kBlock; ++c) sum[c] = 0;
      }
    }
    if (!team.active || op.to == DM_TO_EDGES) continue;
    if (team.segment.piece < 0) {
      store_strip<T, kAligned>(op.out, team.segment.row, m, strip, sum);
    } else {
      store_strip<Real, kAligned>(arguments.cuda.piece_value, team.segment.piece, m, strip, sum);
    }
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    gated_dot_kernel(const __grid_constant__ GatedArguments arguments) {
  using Real = RealOf<T>;
  const DmGated& op = arguments.op;
  const DmMessages& m = op.messages;
  Team<Real> team(m, arguments.cuda, arguments.geometry);
  const int head_lanes = arguments.head_lanes, head_lane = team.lane % head_lanes;
  const int head = (team.tile * arguments.geometry.lanes + team.lane) / head_lanes;

  while (team.take_segment()) {
    while (team.advance()) {
      // Every lane of the warp takes every turn, because they all take part in the shuffles.
      for (int k = 0; __any_sync(kAllLanes, k < team.edges); ++k) {
        const bool working = k < team.edges && head < m.heads && team.weight(k).position >= 0;
        Real dot = 0;
        for (int s = head_lane; working && s < arguments.strips_per_head; s += head_lanes) {
          const Strip strip(m, head, s);
          const GatedStrip<T, kAligned> message(op, team, strip, k);
          Real other[kBlock];
          message.add_up(op.other, other);
          message.for_kept(Columns(team.mask, strip), [&](int c, Real value) {
            if (strip.owns(c)) dot += value * other[c];
          });
        }
        for (int distance = head_lanes / 2; distance > 0; distance /= 2) {
          dot += __shfl_xor_sync(kAllLanes, dot, distance);
        }
        if (!working || head_lane > 0) continue;
        const EdgeWeight<Real> edge = team.weight(k);
        of_head<Real>(op.out, edge.position, head, m) = dot == 0 ? 0 : dot * edge.weight;
      }
    }
  }
}

template <class T, bool kAligned>
cudaError_t gated(const DmGated& op, const DmCuda& cuda) {
  const DmMessages& m = op.messages;
  const int heads = int(m.heads), per_head = strips_per_head(m);
  const int head_lanes = lanes_per_head(per_head, cuda);
  const bool dots = op.to == DM_TO_DOTS;
  const Geometry geometry = dots ? Geometry::of_heads(heads, head_lanes, cuda)
                                 : Geometry::of_strips(heads * per_head, cuda);
  const cudaError_t error =
      launch(dots ? gated_dot_kernel<T, kAligned> : gated_sum_kernel<T, kAligned>,
             GatedArguments{op, cuda, geometry, per_head, head_lanes}, geometry.warps(),
             geometry.shared_bytes<RealOf<T>>(cuda), cuda);
  if (error != cudaSuccess || op.to != DM_TO_ROWS) return error;
  return merge_hubs({m, {}, DM_SUM, op.out, nullptr, nullptr, 1, 0}, cuda);
}

}  // namespace dm

const char* dm_cuda_gated(const DmGated* op, const DmCuda* cuda) {
  const DmTerms &value = op->value, &gate = op->gate, &other = op->other;
  return dm::on_device(cuda->device, [&] {
    return dm::dispatch(
        op->messages, *cuda,
        {value.node, value.row, value.edge, gate.node, gate.row, gate.edge, other.node, other.row,
         other.edge, op->out, cuda->piece_value},
        [&](auto zero, auto aligned) { return dm::gated<decltype(zero), aligned()>(*op, *cuda); });
  });
}
