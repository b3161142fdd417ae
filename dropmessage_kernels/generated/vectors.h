// Vectors of any number of lanes, and the pointwise primitives on them. A truth value is an int32
// of all ones or all zeros. kVectorBytes and kRegisters are defined before this.
#include <stdint.h>

#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

template <class T, int L>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * L)));
};
template <class T, int L>
using Vec = typename VectorOf<T, L>::type;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
template <class T>
constexpr int kWidest = kVectorBytes / sizeof(T);

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class V>
INLINE V from_bytes(const void* bytes) {
  V v;
  __builtin_memcpy(&v, bytes, sizeof v);
  return v;
}

template <class T, class V>
INLINE Vec<T, kLanes<V>> bits_as(V v) {
  return from_bytes<Vec<T, kLanes<V>>>(&v);
}

template <class T, class V>
INLINE Vec<T, kLanes<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<T, kLanes<V>>);
}

// Subtracting 0 keeps the sign of a zero, and compiles to nothing.
template <int L, class T>
INLINE Vec<T, L> splat(T x) {
  return x - Vec<T, L>{};
}

template <class M, class V>
INLINE V where(M truth, V yes, V no) {
  return convert<std::conditional_t<sizeof(Lane<V>) == 8, int64_t, int32_t>>(truth) ? yes : no;
}

template <class V, class F, class... More>
INLINE V each_lane(F function, V v, More... more) {
  UNROLLED for (int lane = 0; lane < kLanes<V>; ++lane) v[lane] = function(v[lane], more[lane]...);
  return v;
}

template <class V>
INLINE Vec<Lane<V>, kWidest<Lane<V>>> widened(V v) {
  auto whole = splat<kWidest<Lane<V>>>(Lane<V>{1});
  __builtin_memcpy(&whole, &v, sizeof v);
  return whole;
}

// For a library's function, which takes whole registers.
template <class V, class F, class... More>
INLINE V all_lanes(F function, V v, More... more) {
  const auto whole = function(widened(v), widened(more)...);
  return from_bytes<V>(&whole);
}

// Both round to the nearest, ties to even, and give the 16 bits in the low half of an int32.
template <class V>
INLINE auto bfloat16_bits(V v) {
  const auto bits = bits_as<int32_t>(v);
  return v == v ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : splat<kLanes<V>>(0x7FC0);
}

template <class V>
INLINE auto half_bits(V v) {
  const auto bits = bits_as<int32_t>(v), size = bits & 0x7FFFFFFF;
  const auto normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const auto tiny = bits_as<int32_t>(bits_as<float>(size) + 0.5f) - (126 << 23);
  const auto huge = (size > 0x7F800000 & 0x200) | 0x7C00;
  return (size < 113 << 23 ? tiny : size < 143 << 23 ? normal : huge) | (bits >> 16 & 0x8000);
}

template <class V>
INLINE auto from_half_bits(V bits) {
  const auto size = (bits & 0x7FFF) << 13;
  const auto tiny = bits_as<int32_t>(convert<float>(bits & 0x3FF) * 0x1p-24f);
  const auto others = size < 31 << 23 ? size + (112 << 23) : size | 0x7F800000;
  return bits_as<float>((size < 1 << 23 ? tiny : others) | (bits & 0x8000) << 16);
}

template <class V>
INLINE V to_bfloat16(V v) {
  return bits_as<float>(bfloat16_bits(v) << 16);
}

template <class V>
INLINE V to_float16(V v) {
  return from_half_bits(half_bits(v));
}

template <class T, int L, class Stored>
INLINE Vec<T, L> load(const Stored* from) {
  if constexpr (std::is_same_v<Stored, bool>) {
    return convert<int32_t>(from_bytes<Vec<uint8_t, L>>(from)) != 0;
  } else if constexpr (std::is_same_v<Stored, Half>) {
    return from_half_bits(convert<int32_t>(from_bytes<Vec<uint16_t, L>>(from)));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return bits_as<float>(convert<int32_t>(from_bytes<Vec<uint16_t, L>>(from)) << 16);
  } else {
    return convert<T>(from_bytes<Vec<Stored, L>>(from));
  }
}

template <class T, int L, class Stored>
INLINE Vec<T, L> spread(const Stored* from) {
  if constexpr (std::is_same_v<Stored, T>) return splat<L>(*from);
  return splat<L>(T(load<T, 1>(from)[0]));
}

template <class Stored, class V>
INLINE void store(Stored* to, V v) {
  if constexpr (std::is_same_v<Stored, Half>) {
    store(reinterpret_cast<uint16_t*>(to), half_bits(v));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    store(reinterpret_cast<uint16_t*>(to), bfloat16_bits(v));
  } else {
    const auto stored = convert<Stored>(v);
    __builtin_memcpy(to, &stored, sizeof stored);
  }
}

// Calls body(first column, lanes) for vectors that cover N columns exactly, the widest first.
template <int N, int L, int kFirst = 0, class Body>
INLINE void for_vectors(Body body) {
  constexpr int kEnd = kFirst + (N - kFirst) / L * L;
  if constexpr (kEnd > kFirst) {
    _Pragma("GCC unroll 4") for (int c = kFirst; c < kEnd; c += L) {
      body(c, std::integral_constant<int, L>{});
    }
  }
  if constexpr (kEnd < N) for_vectors<N, L / 2, kEnd>(body);
}

}  // namespace
