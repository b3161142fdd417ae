// Schedules the fibers of cuda_runtime.h. Warps run one after another.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim;

namespace dm {
uint4 shared_memory[(48 << 10) / sizeof(uint4)];
}

// Saves the System V x86-64 callee-saved registers and swaps stacks. swapcontext() would spend
// a system call on each switch.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace shim {
namespace {

constexpr int kLanes = 32, kStackWords = 1 << 14, kFinished = -1;

struct Fiber {
  alignas(16) void* stack[kStackWords];
  void* top;
  int site;
};

Fiber fibers[kLanes];
void* scheduler;
const std::function<void()>* body;
uint64_t offered[kLanes], exchanged[kLanes];

void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  abort();
}

// Never returns, so it must leave no poisoned frame on the stack for the next warp.
__attribute__((no_sanitize_address)) void run_fiber() {
  (*body)();
  Fiber& fiber = fibers[threadIdx.x % kLanes];
  fiber.site = kFinished;
  switch_stack(&fiber.top, scheduler);
}

void run_warp(unsigned first_thread) {
  for (Fiber& fiber : fibers) {
    fiber.stack[kStackWords - 2] = reinterpret_cast<void*>(run_fiber);
    fiber.top = fiber.stack + kStackWords - 8;  // below it, the six registers
  }
  do {
    for (int lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first_thread + lane;
      switch_stack(&scheduler, fibers[lane].top);
      require(fibers[lane].site == fibers[0].site, "the warp diverged at a warp operation");
    }
    memcpy(exchanged, offered, sizeof offered);
  } while (fibers[0].site != kFinished);
}

}  // namespace

const uint64_t* exchange(unsigned mask, int site, uint64_t value) {
  require(mask == ~0u, "only whole warps are emulated");
  const int lane = threadIdx.x % kLanes;
  offered[lane] = value;
  fibers[lane].site = site;
  switch_stack(&fibers[lane].top, scheduler);
  return exchanged;
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  require(block.x % kLanes == 0, "only whole warps are emulated");
  body = &thread;
  blockDim = block;
  ASAN_POISON_MEMORY_REGION(dm::shared_memory, sizeof dm::shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(dm::shared_memory, shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    memset(dm::shared_memory, 0x7F, shared_bytes);  // as an index, far out of range
    for (unsigned first = 0; first < block.x; first += kLanes) run_warp(first);
  }
}

}  // namespace shim
