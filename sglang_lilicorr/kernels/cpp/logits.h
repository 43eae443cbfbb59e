// Finds each row's best logits and its log-sum-exp. `kernels/top_k.py` holds the torch twin.
#pragma once

#include "vectors.h"

template <class T>
struct TopK {
  Int* tokens;  // [rows, k], best first. Of equal logits, the first token is the better.
  float* best;  // [rows, k]
  float* log_partition;
  const T* logits;
  Int rows, size, row_stride, k;
};

template <class T>
void top_k(const TopK<T>& a) {
  constexpr Int SPAN = 8 * LANES;
  for_each(a.rows, a.size, [&](Int row) {
    const T* logits = a.logits + row * a.row_stride;
    Int* tokens = a.tokens + row * a.k;
    float* best = a.best + row * a.k;
    Int found = 0;
    for (Int start = 0; start < a.size; start += SPAN) {
      const Int end = std::min(start + SPAN, a.size);
      Floats highest = splat(-INFINITE);
      for (Int i = start; i < end; i += LANES) {
        highest = maximum(load(logits + i, end - i, -INFINITE), highest);
      }
      // Most spans hold nothing better than the k-th best so far. The tokens of any other span are
      // inserted into the sorted list one by one.
      if (found == a.k && maximum_of(highest) <= best[a.k - 1]) continue;
      for (Int token = start; token < end; token++) {
        const float logit = std::fmax(float(logits[token]), -INFINITE);  // A NaN ranks last.
        if (found == a.k && !(logit > best[a.k - 1])) continue;
        Int place = found < a.k ? found++ : a.k - 1;
        for (; place && logit > best[place - 1]; place--) {
          best[place] = best[place - 1];
          tokens[place] = tokens[place - 1];
        }
        best[place] = logit;
        tokens[place] = token;
      }
    }
    Floats total = {};
    for (Int i = 0; i < a.size; i += LANES) {
      total += exponential(load(logits + i, a.size - i, -INFINITE) - best[0]);
    }
    a.log_partition[row] = best[0] + std::log(sum_of(total));
  });
}
