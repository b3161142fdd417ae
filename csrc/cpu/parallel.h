// Runs tasks on the caller's thread pool.
#pragma once

#include "../dropmessage.h"

namespace dm {
namespace {

// Calls body(task) for each task in [0, count). A thread starts on a stretch of tasks of its own,
// then helps with the others. Threads on neighbouring tasks would each clear the same fresh page.
template <class Body>
void parallel_for(const DmCpu& cpu, int64_t count, Body body) {
  constexpr int kMostStretches = 64;
  struct alignas(64) Stretch {
    int64_t next, end;
  };
  struct Queue {
    Body& body;
    int64_t count, joined;
    Stretch* stretches;
  };
  Stretch stretches[kMostStretches];
  Queue queue{body, cpu.threads < kMostStretches ? cpu.threads : kMostStretches, 0, stretches};
  for (int64_t i = 0; i < queue.count; ++i) {
    stretches[i] = {count * i / queue.count, count * (i + 1) / queue.count};
  }
  const auto drain = [](void* data) {
    Queue& q = *static_cast<Queue*>(data);
    const int64_t own = __atomic_fetch_add(&q.joined, 1, __ATOMIC_RELAXED);
    for (int64_t i = own; i < own + q.count; ++i) {
      Stretch& s = q.stretches[i % q.count];
      for (int64_t task; (task = __atomic_fetch_add(&s.next, 1, __ATOMIC_RELAXED)) < s.end;) {
        q.body(task);
      }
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

constexpr bool kZeroed = true;

// Memory that is freed with its scope. `data` is null if there was none to be had.
template <class T>
struct Scratch {
  explicit Scratch(int64_t count, bool zeroed = false)
      : data(static_cast<T*>(zeroed ? __builtin_calloc(count * sizeof(T) + 1, 1)
                                    : __builtin_malloc(count * sizeof(T) + 1))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { __builtin_free(data); }
  T* const data;
};

constexpr const char* kOutOfMemory = "out of memory";

}  // namespace
}  // namespace dm
