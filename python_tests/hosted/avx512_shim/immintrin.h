// Stands in for the compiler's header, so that the AVX-512 kernels run on any processor.
// The intrinsics are SIMDe's portable ones, and below those that Debian's version lacks.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/setzero.h>
// The headers below use that one without including it.
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/permutexvar.h>
#include <string.h>

template <class ToLane, class FromLane, class To, class From>
To convert_lanes(From from) {
  constexpr int kCount = sizeof(From) / sizeof(FromLane);
  FromLane in[kCount];
  ToLane out[kCount];
  memcpy(in, &from, sizeof in);
  for (int i = 0; i < kCount; ++i) out[i] = ToLane(in[i]);
  To to;
  memcpy(&to, out, sizeof to);
  return to;
}

template <class From>
__m512i extend_with_zeros(From from) {
  __m512i to = {};
  memcpy(&to, &from, sizeof from);
  return to;
}

#undef _mm512_cvtepi32_epi64
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_epi64(a) convert_lanes<int64_t, int32_t, __m512i>(a)
#define _mm512_cvtepu16_epi32(a) convert_lanes<uint32_t, uint16_t, __m512i>(a)
#define _mm512_cvtph_ps(a) convert_lanes<float, _Float16, __m512>(a)
#define _mm512_cvtps_ph(a, nearest) convert_lanes<_Float16, float, __m256i>(a)
#define _mm512_zextsi128_si512 extend_with_zeros
#define _mm512_zextsi256_si512 extend_with_zeros
