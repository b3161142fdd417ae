# Builds libdropmessage_cpu.so and, where nvcc works, libdropmessage_cuda.so.
# Neither links torch, Python or OpenMP.
cmake_minimum_required(VERSION 3.22)
project(dropmessage LANGUAGES CXX)

option(DROPMESSAGE_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(DROPMESSAGE_REQUIRE_CUDA "Fail if the CUDA kernels cannot be built" OFF)
option(DROPMESSAGE_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_SHARED_LIBRARY_SUFFIX .so)  # the loader opens one name on every platform

add_library(dropmessage_cpu SHARED
  csrc/cpu/dispatch.cpp csrc/cpu/order.cpp csrc/cpu/planner.cpp csrc/cpu/baseline.cpp)
target_compile_options(dropmessage_cpu PRIVATE
  -O2 -ftree-vectorize  # as fast as -O3, and compiles in half the time
  -Wall -Wextra -fno-exceptions -fno-rtti -fno-math-errno -ffp-contract=fast
  $<$<BOOL:${DROPMESSAGE_WERROR}>:-Werror>)
include(CheckLinkerFlag)
check_linker_flag(CXX LINKER:--as-needed LINKER_HAS_AS_NEEDED)  # Apple's linker lacks it
if(LINKER_HAS_AS_NEEDED)
  target_link_options(dropmessage_cpu PRIVATE LINKER:--as-needed)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(dropmessage_cpu PRIVATE csrc/cpu/avx2.cpp csrc/cpu/avx512.cpp)
  set_source_files_properties(csrc/cpu/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/cpu/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma")
endif()
install(TARGETS dropmessage_cpu LIBRARY DESTINATION .)

# Each step either sets cuda_problem, to a reason and a remedy, or lets the next one run.
set(cuda_problem "${DROPMESSAGE_CUDA_FAILURE}")  # from setup.py, after a build that failed
if(NOT DROPMESSAGE_CUDA)
  set(cuda_problem "DROPMESSAGE_CUDA was OFF; reinstall without that option")
endif()
if(NOT cuda_problem)
  include(csrc/cuda/toolkit.cmake)
endif()
if(NOT cuda_problem)
  include(csrc/cuda/architectures.cmake)
endif()

# The note takes the library's place, and `dropmessage info` shows it.
set(note "${PROJECT_BINARY_DIR}/libdropmessage_cuda.txt")
file(REMOVE "${note}")
if(cuda_problem)
  if(DROPMESSAGE_REQUIRE_CUDA)
    message(FATAL_ERROR "The CUDA kernels are required, but ${cuda_problem}")
  elseif(nvcc)
    message(WARNING "No CUDA kernels: ${cuda_problem}")
  else()
    message(STATUS "No CUDA kernels: ${cuda_problem}")
  endif()
  file(WRITE "${note}" "${cuda_problem}\n")
  install(FILES "${note}" DESTINATION .)
  return()
endif()

enable_language(CUDA)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_library(dropmessage_cuda SHARED ${cuda_sources})
# The static runtime looks for the driver on first use, so the library loads without one.
set_target_properties(dropmessage_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(dropmessage_cuda PRIVATE
  -Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all
  $<$<BOOL:${DROPMESSAGE_WERROR}>:-Werror=all-warnings -Xcompiler=-Werror>)
target_link_options(dropmessage_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS dropmessage_cuda LIBRARY DESTINATION .)
