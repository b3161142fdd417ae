// The least that any sparse product must do: fetch each cache line of each indexed row.
// No arithmetic, no rows of a graph, no output. Its time is a floor for the kernels'.
#include <stdint.h>

extern "C" int64_t touch_rows(const char* x, int64_t row_bytes, const int32_t* index, int64_t count,
                              int64_t ahead) {
  int64_t sum = 0;
  for (int64_t e = 0; e < count; ++e) {
    const char* row = x + index[e] * row_bytes;
    const char* later = x + index[e + ahead < count ? e + ahead : e] * row_bytes;
    for (int64_t byte = 0; byte < row_bytes; byte += 64) {
      __builtin_prefetch(later + byte);
      sum += row[byte];
    }
    if (row_bytes % 64) {
      __builtin_prefetch(later + row_bytes - 1);
      sum += row[row_bytes - 1];
    }
  }
  return sum;
}
