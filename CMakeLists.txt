# Builds libdropmessage_cpu.so and, where nvcc is found, libdropmessage_cuda.so.
# Neither links torch, Python or OpenMP.
cmake_minimum_required(VERSION 3.22)
project(dropmessage LANGUAGES CXX)

option(DROPMESSAGE_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(DROPMESSAGE_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(dropmessage_cpu SHARED
  csrc/cpu/dispatch.cpp csrc/cpu/planner.cpp csrc/cpu/baseline.cpp)
target_compile_options(dropmessage_cpu PRIVATE
  -O2 -ftree-vectorize  # as fast as -O3, and compiles in half the time
  -Wall -Wextra -fno-exceptions -fno-rtti -fno-math-errno -ffp-contract=fast
  $<$<BOOL:${DROPMESSAGE_WERROR}>:-Werror>)
target_link_options(dropmessage_cpu PRIVATE LINKER:--as-needed)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(dropmessage_cpu PRIVATE csrc/cpu/avx2.cpp csrc/cpu/avx512.cpp)
  set_source_files_properties(csrc/cpu/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/cpu/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma")
endif()
install(TARGETS dropmessage_cpu LIBRARY DESTINATION .)

if(DROPMESSAGE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(DROPMESSAGE_CUDA AND CMAKE_CUDA_COMPILER)
  include(csrc/cuda/architectures.cmake)
  enable_language(CUDA)
  add_library(dropmessage_cuda SHARED csrc/cuda/edge_dot.cu csrc/cuda/gated.cu
    csrc/cuda/gather_reduce.cu)
  # The static runtime looks for the driver on first use, so the library loads without one.
  set_target_properties(dropmessage_cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(dropmessage_cuda PRIVATE
    -Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all
    $<$<BOOL:${DROPMESSAGE_WERROR}>:-Werror=all-warnings -Xcompiler=-Werror>)
  target_link_options(dropmessage_cuda PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS dropmessage_cuda LIBRARY DESTINATION .)
endif()
