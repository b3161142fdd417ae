// The masked gather-reduce. A thread sums one strip of one segment in registers, in slot order.
// The pieces of a hub go to scratch memory, and a second kernel merges them, also in order.
#include "launch.cuh"
#include "softmax.cuh"

namespace dm {

enum class Kind {
  kSum,
  kSelectiveSum,  // with a weight for each head, or with winners
  kExtremum,
  kSoftmax,
};

struct GatherArguments {
  DmGatherReduce op;
  DmCuda cuda;
  Geometry geometry;
  int strips_per_head;
};

struct MergeArguments {
  DmGatherReduce op;
  DmCuda cuda;
};

// A running maximum. The first edge always wins, then only a larger value or the first NaN.
// The minimum is the maximum of the negated messages.
template <class Real>
DM_DEVICE void keep_larger(Real& best, int32_t& winner, Real value, int32_t position) {
  if (position >= 0 && (winner < 0 || (!(value <= best) && best == best))) {
    best = value;
    winner = position;
  }
}

// The output for a reduced value, before the residual.
template <class Real>
DM_DEVICE Real finish(const DmGatherReduce& op, Real value, int32_t edges) {
  if (op.reduce == DM_MEAN && edges > 0) value /= Real(edges);
  // The addition turns a negated zero back into +0.
  return value * Real(op.reduce == DM_MIN ? -op.gain : op.gain) + 0;
}

template <class T, Kind kKind, bool kAligned>
class Reducer {
 public:
  using Real = RealOf<T>;

  DM_DEVICE Reducer(const GatherArguments& arguments, const Team<Real>& team, const Strip& strip)
      : op_(arguments.op), m_(op_.messages), cuda_(arguments.cuda), team_(team), strip_(strip) {
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) {
      value_[c] = 0;
      winner_.values[c] = -1;
    }
  }

  // Takes in the edges that the team has prepared.
  DM_DEVICE void consume(const Columns& columns) {
    _Pragma("unroll 1") for (int k = 0; k < team_.edges; k += kInFlight) {
      EdgeKey key[kInFlight];
      EdgeWeight<Real> edge[kInFlight];
      Block<T, kAligned> x[kInFlight];
      DM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        key[i] = team_.key(k + i);
        edge[i] = team_.weight(k + i);
        x[i].load(block_of(static_cast<const T*>(m_.x), key[i].node, m_, strip_), strip_);
      }
      if constexpr (kKind == Kind::kSoftmax) {
        weigh_by_attention(key, edge);
      } else if constexpr (kKind != Kind::kSum) {
        weigh_by_head(edge);
      }
      DM_UNROLL
      for (int i = 0; i < kInFlight; ++i) add(columns, key[i], edge[i], x[i]);
    }
  }

  DM_DEVICE void write() const {
    const DmSegment& segment = team_.segment;
    const bool whole = segment.piece < 0;
    const int32_t at = whole ? segment.row : segment.piece;
    if constexpr (kKind == Kind::kExtremum) {
      winner_.store(block_of(whole ? op_.winner : cuda_.piece_winner, at, m_, strip_), strip_);
    }
    if (kKind == Kind::kSoftmax && strip_.leads_head()) {
      of_head<Real>(whole ? op_.softmax.peak : cuda_.piece_peak, at, strip_.head, m_) = peak_;
      of_head<Real>(whole ? op_.softmax.total : cuda_.piece_total, at, strip_.head, m_) = total_;
    }
    if (!whole) {
      Block<Real, kAligned> piece;
      DM_UNROLL
      for (int c = 0; c < kBlock; ++c) piece.values[c] = value_[c];
      return piece.store(block_of(static_cast<Real*>(cuda_.piece_value), at, m_, strip_), strip_);
    }

    Block<T, kAligned> out = {};
    if (op_.residual)
      out.load(block_of(static_cast<const T*>(op_.residual), at, m_, strip_), strip_);
    const Real share = kKind == Kind::kSoftmax ? inverse(total_) : 1;
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) {
      const Real value = finish(op_, value_[c] * share, segment.end - segment.begin);
      out.values[c] = T(value + Real(op_.residual_gain) * out[c]);
    }
    out.store(block_of(static_cast<T*>(op_.out), at, m_, strip_), strip_);
  }

 private:
  DM_DEVICE void weigh_by_head(EdgeWeight<Real> (&edge)[kInFlight]) const {
    DM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (m_.weight_heads > 1 && edge[i].position >= 0) {
        edge[i].weight *= of_head<Real>(m_.edge_weight, edge[i].position, strip_.head, m_);
      }
      if (kKind == Kind::kExtremum && op_.reduce == DM_MIN) edge[i].weight = -edge[i].weight;
    }
  }

  // The online softmax: one rescaling for all the edges in flight.
  DM_DEVICE void weigh_by_attention(const EdgeKey (&key)[kInFlight],
                                    EdgeWeight<Real> (&edge)[kInFlight]) {
    const DmSoftmax& softmax = op_.softmax;
    const Real of_target = of_head<Real>(softmax.score_dst, team_.segment.row, strip_.head, m_);
    Real score[kInFlight], peak = peak_;
    DM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Real sum = of_head<Real>(softmax.score_src, key[i].node, strip_.head, m_) + of_target;
      score[i] = edge[i].position >= 0 ? activate(sum, softmax) : -Real(INFINITY);
      peak = fmax(peak, score[i]);
    }
    const Real carry = exp_below(peak_, peak);
    peak_ = peak;
    total_ *= carry;
    DM_UNROLL
    for (int c = 0; c < kBlock; ++c) value_[c] *= carry;
    DM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Real share = exp_below(score[i], peak);
      total_ += share;
      edge[i].weight *= share;
    }
  }

  DM_DEVICE void add(const Columns& columns, const EdgeKey& key, const EdgeWeight<Real>& edge,
                     const Block<T, kAligned>& x) {
    if constexpr (kKind == Kind::kExtremum) {
      Real message[kBlock] = {};
      columns.for_kept(key.mask, [&](int c) { message[c] = edge.weight * x[c]; });
      DM_UNROLL
      for (int c = 0; c < kBlock; ++c) {
        keep_larger(value_[c], winner_.values[c], message[c], edge.position);
      }
    } else {
      const bool selects = kKind == Kind::kSelectiveSum && m_.mask.winner;
      Block<int32_t, kAligned> winner = {};
      if (selects) {
        const int32_t target = m_.csr.transposed ? key.node : team_.segment.row;
        winner.load(block_of(m_.mask.winner, target, m_, strip_), strip_);
      }
      columns.for_kept(key.mask, [&](int c) {
        if (!selects || winner.values[c] == edge.position) value_[c] += edge.weight * x[c];
      });
    }
  }

  const DmGatherReduce& op_;
  const DmMessages& m_;
  const DmCuda& cuda_;
  const Team<Real>& team_;
  const Strip& strip_;
  Real value_[kBlock];
  Block<int32_t, kAligned> winner_;
  Real peak_ = -Real(INFINITY), total_ = 0;
};

// On unaligned rows, and from sm_100 on, the selective sum needs more registers than two blocks
// leave it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr bool kTightRegisters = true;
#else
constexpr bool kTightRegisters = false;
#endif
template <class T, Kind kKind, bool kAligned>
constexpr int kGatherBlocks =
    kKind == Kind::kSelectiveSum && (kTightRegisters || !kAligned) ? 1 : kFewestBlocks<T>;

template <class T, Kind kKind, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarp, (kGatherBlocks<T, kKind, kAligned>))
    gather_reduce_kernel(const __grid_constant__ GatherArguments arguments) {
  const DmMessages& m = arguments.op.messages;
  Team<RealOf<T>> team(m, arguments.cuda, arguments.geometry);
  const int number = team.tile * arguments.geometry.lanes + team.lane;
  const Strip strip(m, number / arguments.strips_per_head, number % arguments.strips_per_head);
  const Columns columns(team.mask, strip);
  while (team.take_segment()) {
    Reducer<T, kKind, kAligned> reducer(arguments, team, strip);
    while (team.advance()) reducer.consume(columns);
    if (team.active) reducer.write();
  }
}

// One thread for each column of each hub.
template <class T>
__global__ void merge_hubs_kernel(const __grid_constant__ MergeArguments arguments) {
  using Real = RealOf<T>;
  const DmGatherReduce& op = arguments.op;
  const DmMessages& m = op.messages;
  const DmCuda& cuda = arguments.cuda;
  const int64_t width = m.heads * m.head_width;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= cuda.hub_count * width) return;
  const DmHub hub = cuda.hubs[thread / width];
  if (hub.begin == hub.end) return;
  const int column = int(thread % width), head = column / int(m.head_width);
  const Real* piece_value = static_cast<const Real*>(cuda.piece_value) + column;
  const int64_t at = hub.row * width + column;

  Real value = 0;
  if (op.reduce == DM_SOFTMAX) {
    Real peak = -Real(INFINITY), total = 0;
    for (int p = hub.begin; p < hub.end; ++p) {
      peak = fmax(peak, of_head<Real>(cuda.piece_peak, p, head, m));
    }
    for (int p = hub.begin; p < hub.end; ++p) {
      const Real share = exp_below(of_head<Real>(cuda.piece_peak, p, head, m), peak);
      total += share * of_head<Real>(cuda.piece_total, p, head, m);
      value += share * piece_value[p * width];
    }
    value *= inverse(total);
    if (column == head * m.head_width) {
      of_head<Real>(op.softmax.peak, hub.row, head, m) = peak;
      of_head<Real>(op.softmax.total, hub.row, head, m) = total;
    }
  } else if (op.winner) {
    int32_t winner = -1;
    for (int p = hub.begin; p < hub.end; ++p) {
      keep_larger(value, winner, piece_value[p * width], cuda.piece_winner[p * width + column]);
    }
    op.winner[at] = winner;
  } else {
    _Pragma("unroll 8") for (int p = hub.begin; p < hub.end; ++p) value += piece_value[p * width];
  }

  value = finish(op, value, m.csr.ptr[hub.row + 1] - m.csr.ptr[hub.row]);
  if (op.residual) value += Real(op.residual_gain) * Real(static_cast<const T*>(op.residual)[at]);
  static_cast<T*>(op.out)[at] = T(value);
}

template <class T, bool kAligned>
cudaError_t gather_reduce(const DmGatherReduce& op, const DmCuda& cuda) {
  const DmMessages& m = op.messages;
  const int per_head = strips_per_head(m);
  const Geometry geometry = Geometry::of_strips(int(m.heads) * per_head, cuda);
  const GatherArguments arguments = {op, cuda, geometry, per_head};

  auto kernel = gather_reduce_kernel<T, Kind::kSum, kAligned>;
  if (op.reduce == DM_SOFTMAX) {
    kernel = gather_reduce_kernel<T, Kind::kSoftmax, kAligned>;
  } else if (op.winner) {
    kernel = gather_reduce_kernel<T, Kind::kExtremum, kAligned>;
  } else if (m.weight_heads > 1 || m.mask.winner) {
    kernel = gather_reduce_kernel<T, Kind::kSelectiveSum, kAligned>;
  }
  const cudaError_t error =
      launch(kernel, arguments, geometry.warps(), geometry.shared_bytes<RealOf<T>>(cuda), cuda);
  const int64_t hub_warps = (cuda.hub_count * m.heads * m.head_width + kWarp - 1) / kWarp;
  if (error != cudaSuccess || hub_warps == 0) return error;
  return launch(merge_hubs_kernel<T>, MergeArguments{op, cuda}, hub_warps, 0, cuda);
}

}  // namespace dm

const char* dm_cuda_gather_reduce(const DmGatherReduce* op, const DmCuda* cuda) {
  const DmMessages& m = op->messages;
  return dm::on_device(cuda->device, [&] {
    return dm::dispatch(m, *cuda,
                        {m.x, m.mask.winner, op->out, op->winner, op->residual, cuda->piece_value,
                         cuda->piece_winner},
                        [&](auto zero, auto aligned) {
                          return dm::gather_reduce<decltype(zero), aligned()>(*op, *cuda);
                        });
  });
}

const char* dm_cuda_probe(int64_t device) {
  return dm::on_device(device, [] {
    cudaFuncAttributes attributes;  // asking for them loads the code for this GPU, or fails
    return cudaFuncGetAttributes(&attributes, dm::merge_hubs_kernel<float>);
  });
}
