// Walks a list of tensors in fixed chunks, so that results do not depend on the thread count.
#pragma once

#include "cpu/noise.h"
#include "cpu/rows.h"
#include "masks.h"

namespace ff {
namespace {

// Calls body(span, begin, end, chunk) for the chunks [first, last).
template <class Body>
void each_chunk(Spans spans, int64_t first, int64_t last, Body body) {
  const Span* span = spans.items;
  for (int64_t chunk = first; chunk < last; ++chunk) {
    while ((chunk - span->first_chunk) * kChunk >= span->count) ++span;
    const int64_t begin = (chunk - span->first_chunk) * kChunk;
    body(*span, begin, smaller(begin + kChunk, span->count), chunk);
  }
}

template <class Body>
void each_chunk_in_parallel(Spans spans, Body body) {
  in_parallel(spans.chunks, 4 * kChunk,
              [&](int64_t first, int64_t last) { each_chunk(spans, first, last, body); });
}

// The bits of a word that stand for elements, when `left` of them remain.
FF_INLINE uint32_t live_bits(int64_t left) { return left >= 32 ? ~0u : (1u << left) - 1; }

constexpr int kPerWord = 32 / kLanes;

// The bits of |g| order as the numbers do, with NaN above them all.
using Keys = Ints[kPerWord];

// Calls body(word, keys, live) for each 32 elements of [begin, end).
template <class Body>
FF_INLINE void each_word(const Span& span, int64_t begin, int64_t end, Body body) {
  with_type(span.type, [&, values = span.values](auto tag) FF_INLINED {
    constexpr Type T = decltype(tag)::value;
    char tail[32 * size_of(T)] = {};
    for (int64_t i = begin; i < end; i += 32) {
      const char* from = values + i * size_of(T);
      if (end - i < 32) from = static_cast<char*>(memcpy(tail, from, (end - i) * size_of(T)));
      // Hardware prefetchers stop at each page boundary.
      constexpr int kBytes = 32 * size_of(T);
      for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(from + 2048 + line);
      Keys keys;
      FF_UNROLL
      for (int v = 0; v < kPerWord; ++v)
        keys[v] = (Ints)load_as<T>(from + v * kLanes * size_of(T)) & 0x7FFFFFFF;
      body(i / 32, keys, live_bits(end - i));
    }
  });
}

template <class Test>
FF_INLINE uint32_t word_where(const Keys& keys, Test test) {
  uint32_t word = 0;
  FF_UNROLL
  for (int v = 0; v < kPerWord; ++v) word |= to_bits(test(keys[v], v)) << v * kLanes;
  return word;
}

}  // namespace
}  // namespace ff
