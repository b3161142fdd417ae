// Enough of CUDA to run the real kernels on the host. The 32 threads of a warp are fibers: each
// runs alone until it reaches a warp operation, so a missing __syncwarp() shows as a wrong result.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <functional>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace shim {

// Waits for the whole warp, which must be at the same `site`, and returns each lane's value.
const uint64_t* exchange(unsigned mask, int site, uint64_t value);
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);

}  // namespace shim

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint32_t(uint64_t{a} * b >> 32); }

inline void __syncwarp(unsigned mask = ~0u, int site = __builtin_LINE()) {
  shim::exchange(mask, site, 0);
}

inline bool __any_sync(unsigned mask, bool value, int site = __builtin_LINE()) {
  const uint64_t* values = shim::exchange(mask, site, value);
  for (int lane = 0; lane < 32; ++lane) value |= values[lane] != 0;
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int site = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, shim::exchange(mask, site, bits) + ((threadIdx.x ^ distance) % 32), sizeof value);
  return value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** pointers,
                             size_t shared_bytes, cudaStream_t) {
  static_assert(sizeof(Arguments) <= 4096);
  if (grid.x == 0 || block.x == 0 || block.x > 1024 || shared_bytes > 48 << 10) {
    return cudaErrorInvalidConfiguration;
  }
  shim::run_grid(grid, block, shared_bytes, [&] { kernel(*static_cast<Arguments*>(pointers[0])); });
  return cudaSuccess;
}
