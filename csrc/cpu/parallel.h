// Runs tasks on the caller's thread pool.
#pragma once

#include "../dropmessage.h"

namespace dm {
namespace {

// Calls body(task) for each task in [0, count). Threads take the next one as they finish.
template <class Body>
void parallel_for(const DmCpu& cpu, int64_t count, Body body) {
  struct Queue {
    Body& body;
    int64_t count, next;
  } queue{body, count, 0};
  const auto drain = [](void* data) {
    Queue& q = *static_cast<Queue*>(data);
    for (int64_t task; (task = __atomic_fetch_add(&q.next, 1, __ATOMIC_RELAXED)) < q.count;) {
      q.body(task);
    }
  };
  // One thread must enter no parallel region: OpenMP hangs in a forked child. A team smaller than
  // torch's would make the runtime stop and restart threads, so all of them join.
  if (cpu.threads > 1 && count > 1) {
    cpu.parallel(drain, &queue, unsigned(cpu.threads), 0);
  } else {
    drain(&queue);
  }
}

// Uninitialised memory that is freed with its scope. `data` is null if there was none to be had.
template <class T>
struct Scratch {
  explicit Scratch(int64_t count)
      : data(static_cast<T*>(__builtin_malloc(count * sizeof(T) + 1))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { __builtin_free(data); }
  T* const data;
};

constexpr const char* kOutOfMemory = "out of memory";

}  // namespace
}  // namespace dm
