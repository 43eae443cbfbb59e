// Defines what all kernels share: this processor's widest float vectors, the number types, index
// checks and the parallel loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include <omp.h>
#if defined(__AVX__)
#include <immintrin.h>
#endif

// Every field of a kernel's arguments has eight bytes: an Int, a double or a pointer.
using Int = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
constexpr int REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8;
constexpr int REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4;
constexpr int REGISTERS = 32;
#else
constexpr int LANES = 4;
constexpr int REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INFINITE = std::numeric_limits<float>::infinity();
constexpr Int CACHE_LINE = 64;
constexpr int INTO_L2_CACHE = 2;  // This is the locality argument of `__builtin_prefetch`.

// Below this many elements, waking the other threads takes longer than the work.
constexpr Int PARALLEL_ELEMENTS = 16384;

// A bfloat16 is the upper half of a float. Kernels compute in float, and round to the nearest even
// value when they store.
struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t word = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }

  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

inline Int ceil_div(Int count, Int size) { return (count + size - 1) / size; }

inline Floats splat(float value) { return value - Floats{}; }

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// Loads the first `count` values as floats, and fills the other lanes with `padding`.
template <class T>
inline Floats load(const T* values, Int count = LANES, float padding = 0) {
  Floats vector = splat(padding);
  if (count < LANES) {
    for (int lane = 0; lane < count; lane++) vector[lane] = values[lane];
  } else if constexpr (std::is_same_v<T, float>) {
    std::memcpy(&vector, values, sizeof vector);
  } else {
    Halves halves;
    std::memcpy(&halves, values, sizeof halves);
    vector = Floats(__builtin_convertvector(halves, Ints) << 16);
  }
  return vector;
}

template <class T>
inline void store(T* values, Floats vector, Int count = LANES) {
  if (std::is_same_v<T, float> && count >= LANES) {
    std::memcpy(static_cast<void*>(values), &vector, sizeof vector);
  } else {
    for (int lane = 0; lane < std::min<Int>(count, LANES); lane++) values[lane] = vector[lane];
  }
}

inline float sum_of(Floats vector) {
  for (int step = LANES / 2; step; step /= 2) {
    vector += __builtin_shuffle(vector, lane_numbers() ^ step);
  }
  return vector[0];
}

inline float maximum_of(Floats vector) {
  for (int step = LANES / 2; step; step /= 2) {
    vector = maximum(vector, __builtin_shuffle(vector, lane_numbers() ^ step));
  }
  return vector[0];
}

// Computes e^x to two units in the last place. It is 0 below -87, and stops growing at 88.
inline Floats exponential(Floats x) {
  Floats bounded = x < -87.0f ? splat(-87) : x > 88.0f ? splat(88) : x;
  // x = n ln 2 + rest. Adding 1.5 * 2^23 rounds a float to a whole number.
  Floats n = (bounded * 1.44269504f + 12582912.0f) - 12582912.0f;
  // ln 2 is split into two constants, so that the first product is exact.
  Floats rest = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  Floats two_to_the_n = Floats((__builtin_convertvector(n, Ints) + 127) << 23);
  return x < -87.0f ? Floats{} : series * two_to_the_n;
}

// Returns working memory that this thread keeps between calls. `Purpose` is only a tag: each tag
// has separate memory.
template <class Purpose>
inline Floats* workspace(Int vectors) {
  static thread_local std::vector<Floats> memory;
  if (Int(memory.size()) < vectors) memory.resize(vectors);
  return memory.data();
}

inline std::atomic<bool> index_was_out_of_range;

// A kernel skips an index that fails this check, and its launch then raises an error.
inline bool is_in_range(Int index, Int size) {
  bool is_valid = 0 <= index && index < size;
  if (!is_valid) index_was_out_of_range = true;
  return is_valid;
}

// Calls `body` for each number below `count`, on all threads if there is enough work.
template <class Body>
inline void for_each(Int count, Int elements_each, Body body) {
  if (count > 1 && count * elements_each > PARALLEL_ELEMENTS) {
#pragma omp parallel for
    for (Int i = 0; i < count; i++) body(i);
  } else {
    for (Int i = 0; i < count; i++) body(i);
  }
}
