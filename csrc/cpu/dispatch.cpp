// The CPU entry points, which pick the kernels of an instruction set at run time.
#include "dispatch.h"

#include <sys/mman.h>

namespace {

const dm::Kernels& kernels([[maybe_unused]] const DmCpu& cpu) {
#ifdef __x86_64__
  if (cpu.isa == DM_AVX512) return dm::kAvx512Kernels;
  if (cpu.isa == DM_AVX2) return dm::kAvx2Kernels;
#endif
  return dm::kBaselineKernels;
}

}  // namespace

int64_t dm_cpu_best_isa(void) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return DM_BASELINE;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? DM_AVX512 : DM_AVX2;
#else
  return DM_BASELINE;
#endif
}

// Faulting in a fresh output 4 KiB at a time can take as long as filling it.
void dm_cpu_advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

const char* dm_cpu_gather_reduce(const DmGatherReduce* op, const DmCpu* cpu) {
  return kernels(*cpu).gather_reduce[op->messages.dtype](*op, *cpu);
}

const char* dm_cpu_edge_dot(const DmEdgeDot* op, const DmCpu* cpu) {
  return kernels(*cpu).edge_dot[op->messages.dtype](*op, *cpu);
}

const char* dm_cpu_attention_gradient(const DmAttentionGradient* op, const DmCpu* cpu) {
  return kernels(*cpu).attention_gradient[op->messages.dtype](*op, *cpu);
}

const char* dm_cpu_sparse(const DmSparse* op, const DmCpu* cpu) {
  return kernels(*cpu).sparse[op->messages.dtype](*op, *cpu);
}
