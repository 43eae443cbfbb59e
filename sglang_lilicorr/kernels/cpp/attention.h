// Computes attention over the paged KV cache in place, for decode, prefill, blocks and trees.
// `cpu/attention.py` launches it, and `cpu/attention_torch.py` holds the torch twin.
//
// Each lane of a vector is one query: one head of one new token. The queries of a task share a
// KV head, so a key is read once for all of them, and the softmax needs no sum across lanes.
#pragma once

#include "vectors.h"

template <class T>
struct Attend {
  T* output;  // [tokens, heads, value_size]
  const T* queries;
  const T* keys;
  const T* values;
  const int32_t* slot_table;
  const Int* slot_map;  // Maps the table's slots to this layer's. It may be null.
  const Int* spans;     // [3, requests]: the row in the table, the cached tokens, the new tokens.
  const uint8_t* mask;  // [requests, nodes, nodes]. It may be null.
  const float* sinks;   // [heads]. It may be null.
  Int tokens, requests, nodes, heads, kv_heads, key_size, value_size;
  Int query_stride, key_stride, key_head_stride, value_stride, value_head_stride;
  Int table_rows, table_columns, table_stride, map_size, cache_rows;
  Int is_causal, window, chunk;
  double scale, cap;
};

namespace attention_parts {

constexpr int MAX_VECTORS = REGISTERS == 32 ? 3 : 1;
constexpr int STRIP = 8;   // This many keys, or columns of the values, are summed side by side.
constexpr int BLOCK = 32;  // The softmax takes this many keys at a time.

// A task is one thread's unit of work: some of the queries of one request and one KV head.
struct Task {
  Int request, kv_head, first_token, first_query, queries;
};

// Describes one request's tokens, and which of them each new token sees.
template <class T>
struct Sequence {
  const Attend<T>& a;
  const Int request;
  const Int row = a.spans[request];
  const Int cached = a.spans[a.requests + request];
  const Int end = cached + a.spans[2 * a.requests + request];

  bool mask_allows(Int token, Int other) const {
    return a.mask[(request * a.nodes + token) * a.nodes + other];
  }

  // A tree's node is positioned by its depth, which is the number of its ancestors.
  Int position_of(Int key) const {
    if (key < cached || !a.mask) return key;
    Int depth = 0;
    for (Int other = 0; other < key - cached; other++) depth += mask_allows(key - cached, other);
    return cached + depth;
  }

  Int first_visible(Int position) const {
    Int first = a.window >= 0 ? std::max<Int>(position - a.window, 0) : 0;
    return a.chunk ? std::max(first, position / a.chunk * a.chunk) : first;
  }

  Int last_visible(Int position) const {
    Int last = a.is_causal && !a.mask ? position : end - 1;
    return a.chunk ? std::min(last, (position / a.chunk + 1) * a.chunk - 1) : last;
  }

  Int slot_of(Int key) const {
    Int slot = a.slot_table[row * a.table_stride + key];
    if (a.slot_map) slot = is_in_range(slot, a.map_size) ? a.slot_map[slot] : 0;
    return is_in_range(slot, a.cache_rows) ? slot : 0;
  }
};

template <class T>
inline void prefetch(const T* values, Int count) {
  for (Int i = 0; i < count; i += CACHE_LINE / sizeof(T)) {
    __builtin_prefetch(values + i, 0, INTO_L2_CACHE);
  }
}

// Runs one task as an online softmax, with one query in each lane of its vectors. `peak` is the
// highest score so far, `total` the sum of exp(score - peak), and `weighted` the sum of the values
// under those weights.
template <int VECTORS, class T>
class Softmax {
  using Row = Floats[VECTORS];

 public:
  Softmax(const Attend<T>& a, const Task& task) : a(a), task(task), sequence{a, task.request} {
    queries = reinterpret_cast<Row*>(workspace<struct Queries>(a.key_size * VECTORS));
    weighted = reinterpret_cast<Row*>(workspace<struct Weighted>(a.value_size * VECTORS));
    std::memset(queries, 0, a.key_size * sizeof(Row));
    std::memset(weighted, 0, a.value_size * sizeof(Row));
    for (int v = 0; v < VECTORS; v++) peak[v] = splat(std::numeric_limits<float>::lowest());
    for (Int query = 0; query < task.queries; query++) add_query(query);
  }

  void run() {
    for (Int start = first_key; start < end_key; start += BLOCK) {
      const int count = std::min<Int>(BLOCK, end_key - start);
      locate(start, count);
      for (int key = 0; key < count; key += STRIP) score(key, start + BLOCK + key);
      for (int key = 0; key < count; key++) cap_and_mask(start + key, scores[key]);
      update_softmax(count);
      Int column = 0;
      for (; column + STRIP <= a.value_size; column += STRIP) add_values<STRIP>(column, count);
      for (; column < a.value_size; column++) add_values<1>(column, count);
    }
    for (Int query = 0; query < task.queries; query++) write(query);
  }

 private:
  const Attend<T>& a;
  const Task& task;
  const Sequence<T> sequence;
  const Int group = a.heads / a.kv_heads;
  Int first_key = sequence.end, end_key = 0;
  Ints first_visible[VECTORS] = {}, last_visible[VECTORS] = {};
  Row *queries, *weighted;
  Row peak, total = {}, rescale, scores[BLOCK];
  const T *keys[BLOCK], *values[BLOCK];

  Int token_of(Int query) const { return (task.first_query + query) / group; }
  Int head_of(Int query) const { return task.kv_head * group + (task.first_query + query) % group; }
  const T* key_at(Int slot) const {
    return a.keys + slot * a.key_stride + task.kv_head * a.key_head_stride;
  }
  const T* value_at(Int slot) const {
    return a.values + slot * a.value_stride + task.kv_head * a.value_head_stride;
  }

  void add_query(Int query) {
    const Int v = query / LANES, lane = query % LANES;
    const Int token = token_of(query);
    const T* from = a.queries + (task.first_token + token) * a.query_stride;
    for (Int i = 0, offset = head_of(query) * a.key_size; i < a.key_size; i++) {
      queries[i][v][lane] = from[offset + i] * float(a.scale);
    }
    const Int position = sequence.position_of(sequence.cached + token);
    first_visible[v][lane] = sequence.first_visible(position);
    last_visible[v][lane] = sequence.last_visible(position);
    first_key = std::min<Int>(first_key, first_visible[v][lane]);
    end_key = a.mask ? sequence.end : std::max<Int>(end_key, last_visible[v][lane] + 1);
    if (a.sinks) {  // A sink is a key that takes weight and has no value.
      peak[v][lane] = a.sinks[head_of(query)];
      total[v][lane] = 1;
    }
  }

  // Finds a block's keys and values in the cache. Repeats of the last key pad a short block.
  void locate(Int start, int count) {
    for (int key = 0; key < BLOCK; key++) {
      const Int slot = sequence.slot_of(start + std::min(key, count - 1));
      keys[key] = key_at(slot);
      values[key] = value_at(slot);
    }
  }

  // Multiplies all queries with a strip of keys, and prefetches that strip of the next block.
  void score(int first, Int upcoming) {
    for (Int key = upcoming; key < std::min(upcoming + STRIP, end_key); key++) {
      const Int slot = sequence.slot_of(key);
      prefetch(key_at(slot), a.key_size);
      prefetch(value_at(slot), a.value_size);
    }
    Row sums[STRIP] = {};
    for (Int i = 0; i < a.key_size; i++) {
#pragma GCC unroll 8
      for (int key = 0; key < STRIP; key++) {
        const float element = keys[first + key][i];
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) sums[key][v] += element * queries[i][v];
      }
    }
#pragma GCC unroll 8
    for (int key = 0; key < STRIP; key++) {
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) scores[first + key][v] = sums[key][v];
    }
  }

  // Caps one key's scores, and sets them to minus infinity for the queries that may not see it.
  void cap_and_mask(Int key, Row& row) const {
    const int32_t position = sequence.position_of(key);
    for (int v = 0; v < VECTORS; v++) {
      for (int lane = 0; a.cap && lane < LANES; lane++) {
        row[v][lane] = float(a.cap) * std::tanh(row[v][lane] / float(a.cap));
      }
      auto is_visible = (first_visible[v] <= position) & (position <= last_visible[v]);
      row[v] = is_visible ? row[v] : splat(-INFINITE);
    }
    if (!a.mask || key < sequence.cached) return;
    Int token = token_of(0), head = task.first_query % group;
    for (Int query = 0; query < task.queries; query++) {
      if (!sequence.mask_allows(token, key - sequence.cached)) {
        row[query / LANES][query % LANES] = -INFINITE;
      }
      if (++head == group) {
        head = 0;
        token++;
      }
    }
  }

  // Turns the scores into weights. The earlier blocks' sums are rescaled to the new peak.
  void update_softmax(int count) {
    for (int v = 0; v < VECTORS; v++) {
      Floats highest = peak[v], sum = {};
      for (int key = 0; key < count; key++) highest = maximum(highest, scores[key][v]);
      for (int key = 0; key < count; key++) {
        sum += scores[key][v] = exponential(scores[key][v] - highest);
      }
      rescale[v] = exponential(peak[v] - highest);
      total[v] = total[v] * rescale[v] + sum;
      peak[v] = highest;
    }
  }

  // Adds a block's weighted values to `weighted`, for COLUMNS columns from `first` on.
  template <int COLUMNS>
  void add_values(Int first, int count) {
    Row sums[COLUMNS] = {};
    for (int key = 0; key < count; key++) {
#pragma GCC unroll 8
      for (int column = 0; column < COLUMNS; column++) {
        const float element = values[key][first + column];
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) sums[column][v] += element * scores[key][v];
      }
    }
#pragma GCC unroll 8
    for (int column = 0; column < COLUMNS; column++) {
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        weighted[first + column][v] = weighted[first + column][v] * rescale[v] + sums[column][v];
      }
    }
  }

  // A query that sees nothing, as padding may, gets zeros.
  void write(Int query) const {
    const Int v = query / LANES, lane = query % LANES;
    const float normaliser = total[v][lane] == 0 ? 0 : 1 / total[v][lane];
    T* to =
        a.output + ((task.first_token + token_of(query)) * a.heads + head_of(query)) * a.value_size;
    for (Int i = 0; i < a.value_size; i++) to[i] = weighted[i][v][lane] * normaliser;
  }
};

template <int VECTORS, class T>
void run_task(const Attend<T>& a, const Task& task) {
  if constexpr (VECTORS > 1) {
    if (task.queries <= (VECTORS - 1) * LANES) return run_task<VECTORS - 1>(a, task);
  }
  Softmax<VECTORS, T>(a, task).run();
}

}  // namespace attention_parts

// The output has `tokens` rows. Those after the last request's are padding, and are set to zero.
template <class T>
void attend(const Attend<T>& a) {
  using namespace attention_parts;
  constexpr Int MAX_QUERIES = MAX_VECTORS * LANES;
  std::vector<Task> tasks;
  Int first_token = 0;
  for (Int request = 0; request < a.requests; request++) {
    const Sequence<T> sequence{a, request};
    const Int tokens = sequence.end - sequence.cached;
    const Int queries = tokens * a.heads / a.kv_heads;
    if (!is_in_range(sequence.row, a.table_rows) ||
        !is_in_range(tokens, a.tokens - first_token + 1) ||
        !is_in_range(sequence.cached, a.table_columns - tokens + 1)) {
      return;
    }
    for (Int kv_head = 0; kv_head < a.kv_heads; kv_head++) {
      for (Int first = 0; first < queries; first += MAX_QUERIES) {
        const Int count = std::min(MAX_QUERIES, queries - first);
        tasks.push_back({request, kv_head, first_token, first, count});
      }
    }
    first_token += tokens;
  }
  const Int row_size = a.heads * a.value_size;
  std::fill(a.output + first_token * row_size, a.output + a.tokens * row_size, 0.0f);

#pragma omp parallel for schedule(dynamic)
  for (const Task& task : tasks) run_task<MAX_VECTORS>(a, task);
}
