// The host's side of a launch. Nothing here waits for the device.
#pragma once

#include <initializer_list>

#include "team.cuh"

namespace dm {

// Runs work() with `device` current, and puts the caller's device back. Returns an error message.
template <class Work>
const char* on_device(int64_t device, Work work) {
  int previous = 0;
  cudaError_t error = cudaGetDevice(&previous);
  if (error == cudaSuccess) error = cudaSetDevice(int(device));
  if (error == cudaSuccess) {
    error = work();
    if (previous != device) cudaSetDevice(previous);
  }
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that it is not reported again
  return cudaGetErrorString(error);
}

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments), Arguments arguments, int64_t warps,
                   size_t shared_bytes, const DmCuda& cuda) {
  if (warps > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* pointers[] = {&arguments};
  return cudaLaunchKernel(kernel, dim3(unsigned((warps + cuda.warps - 1) / cuda.warps)),
                          dim3(unsigned(cuda.warps * kWarp)), pointers, shared_bytes,
                          static_cast<cudaStream_t>(cuda.stream));
}

// Calls work(T{}, std::bool_constant<aligned>{}), where T is the messages' type, and `aligned`
// says that every row of `matrices` starts on 16 bytes.
template <class Work>
cudaError_t dispatch(const DmMessages& m, const DmCuda& cuda,
                     std::initializer_list<const void*> matrices, Work work) {
  if (cuda.warps < 1 || cuda.warps > kMostWarps || cuda.lanes < 1 || cuda.lanes > kWarp ||
      cuda.most_warps < 1) {
    return cudaErrorInvalidConfiguration;
  }
  const auto with_type = [&](auto zero) {
    // Rows of float64 go with rows of int32 winners, which are the harder to align.
    uintptr_t bits = m.heads * m.head_width * (sizeof zero < 4 ? sizeof zero : 4);
    for (const void* matrix : matrices) bits |= reinterpret_cast<uintptr_t>(matrix);
    return bits % 16 == 0 ? work(zero, std::true_type{}) : work(zero, std::false_type{});
  };
  switch (m.dtype) {
    case DM_FLOAT32:
      return with_type(float{});
    case DM_FLOAT64:
      return with_type(double{});
    case DM_FLOAT16:
      return with_type(__half{});
    default:
      return with_type(__nv_bfloat16{});
  }
}

}  // namespace dm
