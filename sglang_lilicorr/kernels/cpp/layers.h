// These are the small operators of a transformer layer. `cpu/layers.py` launches them.
#pragma once

#include "vectors.h"

template <class T>
struct RmsNorm {
  T* output;
  T* sum;  // It gets input + residual. Both it and `residual` may be null.
  const T* input;
  const T* residual;
  const T* weight;
  Int tokens, heads, size, token_stride;
  double epsilon;
};

// Each head of each token is normalised by itself.
template <class T>
void rms_norm(const RmsNorm<T>& a) {
  for_each(a.tokens * a.heads, a.size, [&](Int row) {
    const T* input = a.input + row / a.heads * a.token_stride + row % a.heads * a.size;
    const Int offset = row * a.size;
    auto values_at = [&](Int i) {
      Floats values = load(input + i, a.size - i);
      return a.residual ? values + load(a.residual + offset + i, a.size - i) : values;
    };
    Floats squares = {};
    for (Int i = 0; i < a.size; i += LANES) squares += values_at(i) * values_at(i);
    const float scale = 1 / std::sqrt(sum_of(squares) / a.size + float(a.epsilon));
    for (Int i = 0; i < a.size; i += LANES) {
      Floats values = values_at(i);
      if (a.sum) store(a.sum + offset + i, values, a.size - i);
      store(a.output + offset + i, values * scale * load(a.weight + i, a.size - i), a.size - i);
    }
  });
}

template <class T>
struct SiluAndMul {
  T* output;
  const T* input;  // Each row holds `size` gates, and then `size` values.
  Int rows, size;
};

template <class T>
void silu_and_mul(const SiluAndMul<T>& a) {
  for_each(a.rows, a.size, [&](Int row) {
    const T* gates = a.input + 2 * row * a.size;
    for (Int i = 0; i < a.size; i += LANES) {
      Floats gate = load(gates + i, a.size - i), value = load(gates + a.size + i, a.size - i);
      store(a.output + row * a.size + i, gate / (1 + exponential(-gate)) * value, a.size - i);
    }
  });
}

template <class T>
struct Rotate {
  T* output;
  const T* input;
  const Int* positions;
  const T* table;  // Each row holds the cosines of one position, and then its sines.
  Int tokens, heads, head_size, token_stride, table_rows, pairs, is_neox;
};

// Applies RoPE. The NeoX style pairs each channel in the first half of the rotated part with one
// in the second half, and the GPT-J style pairs neighbouring channels.
template <class T>
void rotate(const Rotate<T>& a) {
  for_each(a.tokens, a.heads * a.head_size, [&](Int token) {
    if (!is_in_range(a.positions[token], a.table_rows)) return;
    const T* cosines = a.table + a.positions[token] * 2 * a.pairs;
    const T* sines = cosines + a.pairs;
    for (Int head = 0; head < a.heads; head++) {
      const T* __restrict from = a.input + token * a.token_stride + head * a.head_size;
      T* __restrict to = a.output + (token * a.heads + head) * a.head_size;
      auto turn = [&](Int pair, Int first, Int second) {
        to[first] = from[first] * cosines[pair] - from[second] * sines[pair];
        to[second] = from[second] * cosines[pair] + from[first] * sines[pair];
      };
      if (a.is_neox) {
        for (Int pair = 0; pair < a.pairs; pair++) turn(pair, pair, pair + a.pairs);
      } else {
        for (Int pair = 0; pair < a.pairs; pair++) turn(pair, 2 * pair, 2 * pair + 1);
      }
      std::copy(from + 2 * a.pairs, from + a.head_size, to + 2 * a.pairs);
    }
  });
}

template <class T>
struct StoreRows {
  T* cache;
  const T* rows;
  const Int* slots;
  Int count, size, row_stride, cache_rows, cache_stride;
};

// Does cache[slots] = rows. As in torch, a negative slot counts from the end.
template <class T>
void store_rows(const StoreRows<T>& a) {
  for (Int row = 0; row < a.count; row++) {
    const Int slot = a.slots[row] < 0 ? a.slots[row] + a.cache_rows : a.slots[row];
    if (is_in_range(slot, a.cache_rows)) {
      std::copy_n(a.rows + row * a.row_stride, a.size, a.cache + slot * a.cache_stride);
    }
  }
}

template <class T>
struct ConvolveBlocks {
  T* output;
  const T* input;
  const T* changes;  // [tokens, taps, groups]: what each token adds to its groups' weights.
  const T* weights;  // [taps, size]
  Int tokens, size, taps, groups, block, changes_stride;
};

// Applies DFlash's short causal convolution, which stops at the start of a token's block.
template <class T>
void convolve_blocks(const ConvolveBlocks<T>& a) {
  const Int group_size = a.size / a.groups;
  for_each(a.tokens, a.size, [&](Int token) {
    const Int taps = std::min(a.taps, token % a.block + 1);
    for (Int group = 0; group < a.groups; group++) {
      const Int end = (group + 1) * group_size;
      for (Int i = group * group_size; i < end; i += LANES) {
        Floats sum = {};
        for (Int tap = 0; tap < taps; tap++) {
          float change = a.changes[token * a.changes_stride + tap * a.groups + group];
          Floats weights = load(a.weights + tap * a.size + i, end - i) + change;
          sum += weights * load(a.input + (token - tap) * a.size + i, end - i);
        }
        store(a.output + token * a.size + i, sum, end - i);
      }
    }
  });
}
