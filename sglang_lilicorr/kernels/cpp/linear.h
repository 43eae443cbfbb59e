// Computes output = input @ weight.T + bias, on the weights as the model holds them.
//
// With few rows, a product is as fast as its weights arrive from memory. So each thread reads its
// weights once and in order, and prefetches the next tile while it multiplies the current one.
//
// A quad is four consecutive inputs. A vector holds one quad of each of several rows, and is
// multiplied with one quad of weights. A row's sum has the same order whatever else is in the
// batch, so its result does not depend on the batch.
#pragma once

#include "vectors.h"

template <class T>
struct Linear {
  T* output;
  const T* input;
  const T* weight;
  const T* bias;  // It may be null.
  Int rows, inputs, outputs, input_stride;
};

namespace linear_parts {

constexpr int QUAD = 4;
constexpr int ROWS_PER_VECTOR = LANES / QUAD;
// A tile's sums, its inputs and one quad of weights fill the registers.
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int TILE_ROWS = TILE_VECTORS * ROWS_PER_VECTOR;
constexpr int TILE_OUTPUTS = 6;
// Rows are taken in panels of about this many packed bytes, which stay in a core's L2 cache.
constexpr Int PANEL_BYTES = 400 << 10;

inline Floats repeat_quad(const float* quad) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xFFFF, _mm_loadu_ps(quad));
#elif defined(__AVX__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(quad));
#else
  return load(quad);
#endif
}

// Lays one tile's rows out as [quads, vectors]. Copies of the last row pad the last vector.
template <class T>
void pack(const Linear<T>& a, Int first_row, Int rows, Floats* packed) {
  Int padded_rows = ceil_div(rows, ROWS_PER_VECTOR) * ROWS_PER_VECTOR;
  for (Int row = 0; row < padded_rows; row++) {
    const T* from = a.input + (first_row + std::min(row, rows - 1)) * a.input_stride;
    float* to = reinterpret_cast<float*>(packed) + row * QUAD;
    for (Int k = 0; k < a.inputs; k += QUAD, to += padded_rows * QUAD) {
      float quad[QUAD] = {from[k], from[k + 1], from[k + 2], from[k + 3]};
      std::memcpy(to, quad, sizeof quad);
    }
  }
}

// Returns one tile's weights as floats. A last tile with too few outputs is padded with zeros.
template <class T>
const float* weights_of_tile(const Linear<T>& a, Int first_output, Int outputs) {
  const T* weights = a.weight + first_output * a.inputs;
  if constexpr (std::is_same_v<T, float>) {
    if (outputs == TILE_OUTPUTS) return weights;
  }
  Floats* memory = workspace<struct Widened>(ceil_div(TILE_OUTPUTS * a.inputs, LANES));
  float* widened = reinterpret_cast<float*>(memory);
  std::copy_n(weights, outputs * a.inputs, widened);
  std::fill(widened + outputs * a.inputs, widened + TILE_OUTPUTS * a.inputs, 0.0f);
  return widened;
}

// Says where a tile lies in the output, and which weights to prefetch while it is multiplied.
struct Tile {
  Int first_row, rows, first_output, outputs;
  const char* upcoming;
  Int prefetch_bytes_per_quad;
};

// Computes one tile of the output, with as few vectors as its rows need.
template <int VECTORS, class T>
void multiply(const Linear<T>& a, const Tile& tile, const Floats* packed, const float* weights) {
  if constexpr (VECTORS > 1) {
    if (tile.rows <= (VECTORS - 1) * ROWS_PER_VECTOR) {
      return multiply<VECTORS - 1>(a, tile, packed, weights);
    }
  }
  const Int inputs = a.inputs, step = tile.prefetch_bytes_per_quad;
  const char* upcoming = tile.upcoming;
  Floats sums[TILE_OUTPUTS][VECTORS] = {};
  for (Int k = 0; k < inputs; k += QUAD, packed += VECTORS, upcoming += step) {
    __builtin_prefetch(upcoming, 0, INTO_L2_CACHE);
    __builtin_prefetch(upcoming + step / 2, 0, INTO_L2_CACHE);
#pragma GCC unroll 8
    for (int output = 0; output < TILE_OUTPUTS; output++) {
      Floats quad = repeat_quad(weights + output * inputs + k);
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) sums[output][v] += quad * packed[v];
    }
  }

  // Add up each quad, two outputs at a time. A row's two totals end in its first two lanes.
  const Ints lane = lane_numbers();
  const Ints interleaved = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES;
  Floats totals[TILE_OUTPUTS / 2][VECTORS];
#pragma GCC unroll 8
  for (int pair = 0; pair < TILE_OUTPUTS / 2; pair++) {
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; v++) {
      Floats even = sums[2 * pair][v], odd = sums[2 * pair + 1][v];
      Floats halves = __builtin_shuffle(even, odd, interleaved) +
                      __builtin_shuffle(even, odd, interleaved + 2);
      totals[pair][v] = halves + __builtin_shuffle(halves, lane ^ 2);
    }
  }
  for (Int row = 0; row < tile.rows; row++) {
    T* to = a.output + (tile.first_row + row) * a.outputs + tile.first_output;
    auto total = [&](int output) {
      return reinterpret_cast<const float*>(totals[output / 2])[row * QUAD + output % 2];
    };
    if (tile.outputs == TILE_OUTPUTS && !a.bias) {
      for (int output = 0; output < TILE_OUTPUTS; output++) to[output] = total(output);
    } else {
      for (int output = 0; output < tile.outputs; output++) {
        to[output] = total(output) + (a.bias ? float(a.bias[tile.first_output + output]) : 0.0f);
      }
    }
  }
}

}  // namespace linear_parts

// `inputs` must be a multiple of QUAD.
template <class T>
void linear(const Linear<T>& a) {
  using namespace linear_parts;
  const Int tile_vectors = a.inputs / QUAD * TILE_VECTORS;
  const Int panel_tiles = std::max<Int>(1, PANEL_BYTES / (tile_vectors * sizeof(Floats)));
  const Int panels = ceil_div(a.rows, panel_tiles * TILE_ROWS);
  const Int panel_rows = ceil_div(a.rows, panels * TILE_ROWS) * TILE_ROWS;

#pragma omp parallel if (a.inputs * a.outputs * a.rows > 8 * PARALLEL_ELEMENTS)
  for (Int start = 0; start < a.rows; start += panel_rows) {
    const Int rows = std::min(panel_rows, a.rows - start);
    const Int row_tiles = ceil_div(rows, TILE_ROWS);
    auto rows_of = [&](Int i) { return std::min<Int>(TILE_ROWS, rows - i * TILE_ROWS); };
    Floats* packed = workspace<struct Packed>(row_tiles * tile_vectors);
    for (Int i = 0; i < row_tiles; i++) {
      pack(a, start + i * TILE_ROWS, rows_of(i), packed + i * tile_vectors);
    }
    // Each tile of rows prefetches its share of the next weights.
    const Int bytes_per_quad = ceil_div(TILE_OUTPUTS * QUAD * sizeof(T), row_tiles);

#pragma omp for schedule(guided, 4) nowait
    for (Int first = 0; first < a.outputs; first += TILE_OUTPUTS) {
      const Int outputs = std::min<Int>(TILE_OUTPUTS, a.outputs - first);
      const float* weights = weights_of_tile(a, first, outputs);
      auto upcoming = reinterpret_cast<const char*>(a.weight + (first + TILE_OUTPUTS) * a.inputs);
      for (Int i = 0; i < row_tiles; i++, upcoming += bytes_per_quad * (a.inputs / QUAD)) {
        Tile tile{start + i * TILE_ROWS, rows_of(i), first, outputs, upcoming, bytes_per_quad};
        multiply<TILE_VECTORS>(a, tile, packed + i * tile_vectors, weights);
      }
    }
  }
}
