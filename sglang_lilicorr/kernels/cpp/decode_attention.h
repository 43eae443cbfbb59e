// Computes the attention of one new token a row over a dense KV cache, as transformers keeps it.
// `kernels/decode_attention.py` launches it, and holds the torch twin.
//
// The lanes of a vector are a head's channels, so a single query fills them.
#pragma once

#include "vectors.h"

template <class T>
struct DecodeAttention {
  T* output;            // [rows, heads, size]
  const T* queries;     // [rows, heads, size]
  const T* keys;        // [rows, kv_heads, length, size], as are the values.
  const T* values;
  const uint8_t* mask;  // [rows, length]: which keys a row sees.
  Int rows, heads, kv_heads, length, size;
  Int row_stride, head_stride;
  double scale;
};

// `size` must be a multiple of LANES.
template <class T>
void decode_attention(const DecodeAttention<T>& a) {
  constexpr int STRIP = 4;  // This many vectors of a value are summed side by side.
  const Int vectors = a.size / LANES, score_vectors = ceil_div(a.length, LANES);
  for_each(a.rows * a.heads, a.length * a.size, [&](Int task) {
    const Int row = task / a.heads, kv_head = task % a.heads / (a.heads / a.kv_heads);
    const Int offset = row * a.row_stride + kv_head * a.head_stride;
    const uint8_t* mask = a.mask + row * a.length;
    Floats* query = workspace<struct DecodeQuery>(vectors);
    for (Int v = 0; v < vectors; v++) {
      query[v] = load(a.queries + task * a.size + v * LANES) * float(a.scale);
    }

    Floats* weights = workspace<struct DecodeWeights>(score_vectors);
    std::fill(weights, weights + score_vectors, splat(-INFINITE));
    float* weight_of = reinterpret_cast<float*>(weights);
    for (Int key = 0; key < a.length; key++) {
      if (!mask[key]) continue;
      Floats products = {};
      for (Int v = 0; v < vectors; v++) {
        const Int at = offset + key * a.size + v * LANES;
        __builtin_prefetch(a.values + at, 0, INTO_L2_CACHE);
        products += query[v] * load(a.keys + at);
      }
      weight_of[key] = sum_of(products);
    }
    Floats highest = splat(-INFINITE), total = {};
    for (Int v = 0; v < score_vectors; v++) highest = maximum(highest, weights[v]);
    const float peak = maximum_of(highest);
    for (Int v = 0; v < score_vectors; v++) total += weights[v] = exponential(weights[v] - peak);

    for (Int first = 0; first < vectors; first += STRIP) {
      const Int count = std::min<Int>(STRIP, vectors - first);
      Floats sums[STRIP] = {};
      for (Int key = 0; key < a.length; key++) {
        if (!mask[key]) continue;
        const T* value = a.values + offset + key * a.size + first * LANES;
#pragma GCC unroll 4
        for (int v = 0; v < STRIP; v++) {
          if (v < count) sums[v] += weight_of[key] * load(value + v * LANES);
        }
      }
      T* output = a.output + task * a.size + first * LANES;
      for (int v = 0; v < count; v++) store(output + v * LANES, sums[v] / sum_of(total));
    }
  });
}
