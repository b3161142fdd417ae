// The C interface of the native libraries. It knows pointers, not frameworks.
//
// Every field is eight bytes wide, so abi.py can pack the structs without a compiler. Arrays are
// dense and row-major. "Real" is double for DM_FLOAT64 and float for the other types. Arguments
// are trusted: the caller has validated them. Functions return null, or a static error message.
#pragma once

#include <stdint.h>

#define DM_API extern "C" __attribute__((visibility("default")))

enum { DM_FLOAT32, DM_FLOAT64, DM_FLOAT16, DM_BFLOAT16 };
enum { DM_SUM, DM_MEAN, DM_MAX, DM_MIN, DM_SOFTMAX };
enum { DM_TO_ROWS = 0, DM_TO_DOTS = 2, DM_TO_VALUES = 3 };

// One direction of a graph: all that is the same in every call. A slot is an edge's place in the
// order of the rows, a position its place in the caller's. Rows are targets and `index` holds
// sources, or the reverse when `transposed`.
struct DmCsr {
  const int32_t* ptr;       // [rows + 1]
  const int32_t* index;     // [slots]
  const int32_t* position;  // [slots], rising within a row
  const int32_t* id_low;    // [slots], for the mask
  const int32_t* id_high;   // [slots]; null sign-extends id_low
  const void* weight;       // Real [slots], or null
  int64_t rows;
  int64_t nodes;  // every index is below this
  int64_t slots;  // those from ptr[rows] on can be read, but are in no row
  int64_t transposed;
  // [rows], or null: the node that each row stands for. Only for dm_cpu_gather_reduce's sum or mean
  // with rows of over 64 bytes of Real, at most one weight for each edge, and no winner.
  const int32_t* order;
};

// Which elements of which messages take part.
struct DmMask {
  int64_t drops;              // otherwise only `winner` counts
  uint64_t seed;              // unless it is stored
  const uint64_t* seed_at;    // [1], or null
  const int32_t* thresholds;  // [sources]; null uses `threshold` for all
  int64_t threshold_stride;   // 1; or on a GPU 0, if `thresholds` holds one for all
  int64_t threshold;          // in [0, 65536]
  int64_t step;
  int64_t per_column;     // otherwise one draw decides for the whole message
  const int32_t* winner;  // [targets, width]; if given, only the edge at that position takes part
};

// The messages weight * keep * scale * x[index], which no kernel stores.
struct DmMessages {
  DmCsr csr;
  DmMask mask;
  const void* edge_weight;  // Real [positions, weight_heads], or null
  int64_t weight_heads;     // 1 or heads
  const void* x;            // dtype [nodes, heads, head_width]
  int64_t dtype;
  int64_t heads;
  int64_t head_width;
};

// Attention weights: exp(leaky_relu(score_src[source] + score_dst[target]) - peak) / total.
// A score of -inf stays -inf under any slope.
struct DmSoftmax {
  const void* score_src;  // Real [sources, heads]; null without attention
  const void* score_dst;  // Real [targets, heads]
  void* peak;             // Real [targets, heads], written by gather_reduce and read by edge_dot
  void* total;            // likewise
  double negative_slope;
};

// out[row] = gain * reduce(the row's messages) + residual_gain * residual[row]
struct DmGatherReduce {
  DmMessages messages;
  DmSoftmax softmax;
  int64_t reduce;
  void* out;             // dtype [rows, width]
  int32_t* winner;       // [rows, width], for DM_MAX and DM_MIN: a position, or -1 in an empty row
  const void* residual;  // dtype [rows, width], or null
  double gain;
  double residual_gain;
};

// out[position, head] = the dot product of that message's head with y[row, head].
// With attention, on a GPU alone, `out` is the gradient of the edge's score instead, and `alpha`
// its weight.
struct DmEdgeDot {
  DmMessages messages;  // never transposed, and without edge_weight
  DmSoftmax softmax;
  const void* y;      // dtype [rows, width]
  void* out;          // Real [positions, heads]
  const void* delta;  // Real [rows, heads]: y . the output of the attention
  void* alpha;        // Real [positions, heads]
};

// ---- CPU ----

enum { DM_BASELINE, DM_AVX2, DM_AVX512 };

struct DmCpu {
  // GOMP_parallel of the OpenMP runtime that the process already uses, which GNU, LLVM and Intel
  // all export. Not called for one thread.
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int64_t threads;
  int64_t isa;
};

// The gradients of attention, in one pass. GPUs get them from edge_dot and gather_reduce.
struct DmAttentionGradient {
  DmMessages messages;    // transposed and without weights; x is the gradient of the output
  DmCsr forward;          // the other direction
  const void* y;          // dtype [sources, width]: the x of the forward pass
  const void* score_src;  // Real [sources, heads]
  const void* of_target;  // Real [targets, 4, heads]: score_dst, peak, total, and DmEdgeDot's delta
  double negative_slope;
  void* grad_score;  // Real [positions, heads], as scratch
  void* grad_y;      // dtype [sources, width]
  void* grad_src;    // Real [sources, heads]
  void* grad_dst;    // Real [targets, heads]
};

// A matrix as its rows' non-zeros, in any order within a row. With a null `ptr` it is dense.
struct DmNonzeros {
  int64_t* ptr;  // [rows + 1]
  int32_t* column;
  void* value;  // Real
};

// The messages of a sparse x, of DM_FLOAT32 or DM_FLOAT64. Each head sends the same row of it.
//
//   DM_TO_ROWS    out[row] = gain * the sum of its messages + y_gain * y[row], where y is sparse or
//                 absent. A sparse `out` gets the elements that something kept has reached.
//   DM_TO_DOTS    out[position, head] = gain * (the message without edge_weight) . y[row, head].
//                 A sparse y must have all such elements, and `out` must be zeroed.
//   DM_TO_VALUES  Transposed. For each non-zero of x, gain * the messages of a dense y that reach
//   it.
struct DmSparse {
  DmMessages messages;  // without x and winner; weight_heads is heads
  DmNonzeros x;         // [sources, head_width]
  DmNonzeros y;         // [targets, width]
  DmNonzeros out;
  const int64_t*
      room;  // [rows + 1], for a sparse `out`: its ptr, were each row as long as it can be
  int64_t to;
  double gain;
  double y_gain;
};

// Copies one or both ends of the edges to int32, and describes each end.
struct DmNarrow {
  const void* values;   // [ends, count]
  int64_t value_bytes;  // 4 or 8
  int64_t ends;
  int64_t count;
  int32_t* narrow;  // [ends, count]
  int64_t compare;  // leave `narrow` as it is
  int64_t* result;  // [ends, 3]: minimum, maximum, and whether it falls (or, compared, differs)
};

// A stable counting sort of edges by row. With `loops`, the edges from a node to itself go past
// the last row, and each of the first `loops` rows ends with a new loop, at position edges + row.
struct DmSort {
  const int32_t* row;   // [edges]
  const int32_t* node;  // [edges]
  int64_t rows;
  int64_t edges;
  int64_t loops;
  int64_t ordered;  // `row` never falls and there are no loops, so `node` serves as the index
  int32_t* ptr;     // the three arrays of DmCsr
  int32_t* index;
  int32_t* position;
  int32_t* id;  // [slots], or null: the position, and -1 - row for a new loop
};

// out[slot] = weight[position] * of_row[row] * of_node[index]. A null factor is 1.
struct DmWeigh {
  const int32_t* ptr;  // as in DmCsr
  const int32_t* index;
  const int32_t* position;
  int64_t rows;
  int64_t slots;
  const void* weight;   // Real [positions]
  const void* of_row;   // Real [rows]
  const void* of_node;  // Real [nodes]
  int64_t real_bytes;   // 4 or 8
  void* out;            // Real [slots]
};

// One direction of a small graph without weights or ids, for float sums: validates, sorts, weighs.
struct DmPlan {
  const void* edge_index;  // [ends, edges]
  int64_t value_bytes;     // 4 or 8
  int64_t ends;            // 2; or 1 for the targets alone, of the sources 0, 1, ...
  int64_t edges;
  int64_t sources;  // as the messages flow
  int64_t targets;
  int64_t flipped;  // they flow from row 1 to row 0
  int64_t transposed;
  int64_t loops;  // as in DmSort
  int64_t gcn;    // divide by the root of both ends' in-degree
  int64_t mean;   // divide by the target's
  DmCsr* csr;     // the result, then rows + 1 + 6 * slots + targets words for its arrays
};

// An order of the rows in which those that gather the same nodes are close together.
struct DmOrder {
  const int32_t* ptr;  // as in DmCsr
  const int32_t* index;
  int64_t rows;
  int64_t nodes;
  int64_t cached;   // how many gathered nodes a cache is taken to hold
  int32_t* order;   // [rows]
  int64_t* misses;  // [2]: of that cache, with the rows as they are and in `order`
};

DM_API int64_t dm_cpu_best_isa(void);
DM_API void dm_cpu_advise_huge_pages(void* data, int64_t bytes);
DM_API const char* dm_cpu_narrow(const DmNarrow*, const DmCpu*);
DM_API const char* dm_cpu_sort(const DmSort*, const DmCpu*);
DM_API const char* dm_cpu_plan(const DmPlan*, const DmCpu*);
DM_API const char* dm_cpu_weigh(const DmWeigh*, const DmCpu*);
DM_API const char* dm_cpu_order(const DmOrder*, const DmCpu*);
DM_API const char* dm_cpu_gather_reduce(const DmGatherReduce*, const DmCpu*);
DM_API const char* dm_cpu_edge_dot(const DmEdgeDot*, const DmCpu*);
DM_API const char* dm_cpu_attention_gradient(const DmAttentionGradient*, const DmCpu*);
DM_API const char* dm_cpu_sparse(const DmSparse*, const DmCpu*);

// ---- CUDA ----

// A whole row, or one piece of a hub.
struct alignas(16) DmSegment {
  int32_t begin, end;  // slots
  int32_t row;
  int32_t piece;  // its row in the scratch arrays, or -1 for a whole row; padding has a spare one
};

struct DmHub {
  int32_t row;
  int32_t begin, end;  // pieces; none in an entry that only pads the list
};

struct DmCuda {
  void* stream;
  int64_t device;
  const DmSegment* segments;  // longest first
  int64_t segment_count;
  const DmHub* hubs;
  int64_t hub_count;
  void* piece_value;      // Real [pieces, width]
  int32_t* piece_winner;  // [pieces, width], for DM_MAX and DM_MIN
  void* piece_peak;       // Real [pieces, heads], for DM_SOFTMAX
  void* piece_total;      // likewise
  int64_t warps;          // per block, 1 to 8
  int64_t lanes;          // the most that share one row, 1 to 32
  int64_t most_warps;     // in a grid; beyond that, each takes several segments in turn
};

DM_API const char* dm_cuda_probe(int64_t device);  // why the kernels cannot run there
DM_API const char* dm_cuda_gather_reduce(const DmGatherReduce*, const DmCuda*);
DM_API const char* dm_cuda_edge_dot(const DmEdgeDot*, const DmCuda*);
