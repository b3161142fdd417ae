// Serves calls to the C interface over standard input and output, so that the Python tests can run
// kernels that their own process cannot load: sanitised ones, and those of another architecture.
//
// All numbers are int64. A request is the function's number, then the buffers, each as (bytes,
// misalignment, content), then the two structs, each as a count of (is a buffer, value) fields.
// The reply is an error message's length and text, then the buffers' contents.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <thread>
#include <vector>

#include "dropmessage.h"

namespace {

int64_t read_number() {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

// An allocation of its own for each tensor, so that AddressSanitizer knows where it ends.
struct Buffer {
  void* allocation;
  char* data;
  size_t bytes;
};

Buffer read_buffer() {
  const size_t bytes = read_number(), misalignment = read_number();
  void* allocation;
  if (posix_memalign(&allocation, 16, misalignment + bytes)) abort();
  char* data = static_cast<char*>(allocation) + misalignment;
  if (fread(data, 1, bytes, stdin) != bytes) abort();
  return {allocation, data, bytes};
}

using Fields = std::vector<int64_t>;

Fields read_fields(const std::vector<Buffer>& buffers) {
  Fields fields(read_number());
  for (int64_t& field : fields) {
    const bool is_buffer = read_number();
    field = read_number();
    if (is_buffer) field = reinterpret_cast<int64_t>(buffers[field].data);
  }
  return fields;
}

template <class Problem, class Launch>
const char* call(const char* (*function)(const Problem*, const Launch*), const Fields& problem,
                 const Fields& launch) {
  Problem p;
  Launch l;
  if (8 * problem.size() != sizeof p || 8 * launch.size() != sizeof l) return "wrong field count";
  memcpy(&p, problem.data(), sizeof p);
  memcpy(&l, launch.data(), sizeof l);
  return function(&p, &l);
}

#ifdef RUN_CUDA
const char* serve(int64_t function, const Fields& problem, const Fields& launch) {
  if (function == 0) return call(dm_cuda_gather_reduce, problem, launch);
  return call(dm_cuda_edge_dot, problem, launch);
}
#else
void run_threads(void (*body)(void*), void* data, unsigned count, unsigned) {
  std::vector<std::thread> threads;
  for (unsigned i = 0; i < count; ++i) threads.emplace_back(body, data);
  for (std::thread& thread : threads) thread.join();
}

const char* serve(int64_t function, const Fields& problem, Fields launch) {
  launch[0] = reinterpret_cast<int64_t>(&run_threads);
  if (function == 0) return call(dm_cpu_gather_reduce, problem, launch);
  if (function == 1) return call(dm_cpu_edge_dot, problem, launch);
  if (function == 2) return call(dm_cpu_narrow, problem, launch);
  if (function == 3) return call(dm_cpu_sort, problem, launch);
  if (function == 4) return call(dm_cpu_weigh, problem, launch);
  if (function == 5) return call(dm_cpu_attention_gradient, problem, launch);
  if (function == 6) return call(dm_cpu_sparse, problem, launch);
  return call(dm_cpu_order, problem, launch);
}
#endif

}  // namespace

int main() {
  for (;;) {
    const int64_t function = read_number();
    std::vector<Buffer> buffers(read_number());
    for (Buffer& buffer : buffers) buffer = read_buffer();
    const Fields problem = read_fields(buffers), launch = read_fields(buffers);

    const char* error = serve(function, problem, launch);
    const int64_t length = error ? strlen(error) : 0;
    fwrite(&length, sizeof length, 1, stdout);
    if (error) fputs(error, stdout);
    for (const Buffer& buffer : buffers) {
      fwrite(buffer.data, 1, buffer.bytes, stdout);
      free(buffer.allocation);
    }
    fflush(stdout);
  }
}
