// Radix selection of the `keep` largest keys; equal keys are kept in the order of the list.
//
// A sample brackets the answer. One pass then sets the bits above the bracket and lists the few
// keys inside it, and the digits of the answer are counted on those lists alone.
#pragma once

#include "cpu/chunks.h"

namespace ff {
namespace {

class TopShare {
 public:
  TopShare(Spans spans, int64_t keep)
      : spans_(spans), keep_(keep), lists_(1, spans.chunks), entries_(spans.chunks, kListed) {}

  void run() {
    bracket_from_sample();
    for (;;) {
      int64_t above = 0, inside = 0;
      split();
      for (int64_t chunk = 0; chunk < spans_.chunks; ++chunk)
        above += lists_[chunk].above, inside += lists_[chunk].inside;
      if (above > keep_)
        low_ = high_ + 1, high_ = kTop;  // the sample misled us
      else if (above + inside < keep_)
        high_ = low_ - 1, low_ = 0;
      else
        return finish(keep_ - above);
    }
  }

 private:
  static constexpr int32_t kTop = 0x7FFFFFFF;
  static constexpr int kDigits = 2048, kListed = kChunk / 16;

  struct List {
    int32_t above, inside;  // over kListed, the chunk is read again instead
  };
  struct Entry {
    int32_t key, position;
  };

  // Narrows [low, high] to the key of this rank, counting from the largest; each(visit) lists keys.
  // Returns how many keys equal to it come at or before that rank.
  template <class Each>
  static int64_t select(int32_t& low, int32_t& high, int64_t rank, Each each) {
    while (low < high) {
      const uint32_t range = high - low, first = low;
      const int shift = larger(0, 32 - __builtin_clz(range) - 11);
      int64_t counts[kDigits] = {};
      each(counts, [=](int64_t* own, int32_t key, int64_t times) {
        if (key - first <= range) own[(key - first) >> shift] += times;
      });
      int digit = range >> shift;
      for (; digit > 0 && counts[digit] < rank; --digit) rank -= counts[digit];
      low += digit << shift, high = smaller<int64_t>(high, low + (int64_t{1} << shift) - 1);
    }
    return rank;
  }

  void bracket_from_sample() {
    int64_t total = 0, taken = 0;
    for (int64_t i = 0; i < spans_.count; ++i) total += spans_.items[i].count;
    // Neighbouring gradients are alike, so the sample takes single elements, far apart.
    const int64_t stride = larger<int64_t>(64, total / 32768) | 1;
    const Buffer<int32_t> sample(1, total / stride + 1);
    for (int64_t i = 0, next = stride / 2; i < spans_.count; next -= spans_.items[i++].count) {
      const Span& span = spans_.items[i];
      with_type(span.type, [&](auto tag) {
        constexpr Type T = decltype(tag)::value;
        for (; next < span.count; next += stride) {
          __builtin_prefetch(span.values + (next + 16 * stride) * size_of(T));
          const Floats one = gather<T>(span.values + next * size_of(T), 0, 1);
          sample[taken++] = ((Ints)one)[0] & kTop;
        }
      });
    }
    const auto quantile = [&](int64_t rank) {
      int32_t low = 0, high = kTop;
      select(low, high, rank, [&](int64_t* counts, auto visit) {
        for (int64_t i = 0; i < taken; ++i) visit(counts, sample[i], 1);
      });
      return low;
    };
    const double share = static_cast<double>(keep_) / total, rank = share * taken;
    const double margin = 4 * __builtin_sqrt(rank * (1 - share)) + 4;
    high_ = rank - margin >= 1 ? quantile(rank - margin) : kTop;
    low_ = rank + margin <= taken ? quantile(rank + margin) : 0;
  }

  // Calls body(word, above, inside, keys) over a chunk.
  template <class Body>
  FF_INLINE void compare(const Span& span, int64_t begin, int64_t end, Body body) const {
    each_word(span, begin, end,
              [=, low = low_, high = high_](int64_t word, const Keys& keys, uint32_t live) {
                const uint32_t above = word_where(keys, [=](Ints key, int) { return key > high; });
                const uint32_t below = word_where(keys, [=](Ints key, int) { return key < low; });
                body(word, above & live, ~(above | below) & live, keys);
              });
  }

  void split() {
    each_chunk_in_parallel(spans_, [&](const Span& span, int64_t begin, int64_t end,
                                       int64_t chunk) {
      // Whether a word has a key inside cannot be predicted, so no branch asks until the end.
      uint32_t pending[kChunk / 32], *bits = span.bits;
      int32_t keys[kChunk], busy[kChunk / 32], words = 0;
      List list = {0, 0};
      compare(span, begin, end,
              [&](int64_t word, uint32_t above, uint32_t inside, const Keys& own) {
                bits[word] = above;
                list.above += __builtin_popcount(above), list.inside += __builtin_popcount(inside);
                FF_UNROLL
                for (int v = 0; v < kPerWord; ++v) store(keys + 32 * words + v * kLanes, own[v]);
                pending[words] = inside, busy[words] = word - begin / 32;
                words += inside != 0;
              });
      lists_[chunk] = list;
      if (list.inside > kListed) return;
      Entry* entry = entries_ + chunk * kListed;
      for (int32_t i = 0, n = 0; n < list.inside; ++n) {
        const int bit = __builtin_ctz(pending[i]);
        entry[n] = {keys[32 * i + bit], 32 * busy[i] + bit};
        i += (pending[i] &= pending[i] - 1) == 0;
      }
    });
  }

  // Calls visit(key, word, bits) for the keys inside the bracket, in order.
  template <class Visit>
  FF_INLINE void each_inside(const Span& span, int64_t begin, int64_t end, int64_t chunk,
                             Visit visit) const {
    if (const int32_t count = lists_[chunk].inside; count <= kListed) {
      for (const Entry *entry = entries_ + chunk * kListed, *last = entry + count; entry < last;
           ++entry)
        visit(entry->key, (begin + entry->position) / 32, 1u << entry->position % 32);
      return;
    }
    // Chunks are crowded when many keys are equal, such as zeros; those go a word at a time.
    compare(span, begin, end, [&](int64_t word, uint32_t, uint32_t inside, const Keys& keys) {
      int32_t flat[32];
      FF_UNROLL
      for (int v = 0; v < kPerWord; ++v) store(flat + v * kLanes, keys[v]);
      while (inside) {
        const int32_t first = flat[__builtin_ctz(inside)];
        const uint32_t same =
            inside & word_where(keys, [=](Ints key, int) { return key == first; });
        visit(first, word, same);
        inside &= ~same;
      }
    });
  }

  void finish(int64_t rank) {
    if (rank == 0) return;
    int32_t answer = low_, high = high_;
    int64_t ties = select(answer, high, rank, [&](int64_t* counts, auto visit) {
      in_parallel(spans_.chunks, kChunk, [&](int64_t first, int64_t last) {
        int64_t own[kDigits] = {};
        each_chunk(spans_, first, last,
                   [&](const Span& span, int64_t begin, int64_t end, int64_t chunk) {
                     each_inside(span, begin, end, chunk, [&](int32_t key, int64_t, uint32_t bits) {
                       visit(own, key, __builtin_popcount(bits));
                     });
                   });
        for (int i = 0; i < kDigits; ++i)
          if (own[i]) __atomic_fetch_add(counts + i, own[i], __ATOMIC_RELAXED);
      });
    });
    // `above` now counts each chunk's ties, and then how many of them it may keep.
    each_chunk_in_parallel(
        spans_, [&](const Span& span, int64_t begin, int64_t end, int64_t chunk) {
          int32_t equal = 0;
          each_inside(span, begin, end, chunk, [&](int32_t key, int64_t word, uint32_t bits) {
            span.bits[word] |= key > answer ? bits : 0;
            equal += key == answer ? __builtin_popcount(bits) : 0;
          });
          lists_[chunk].above = equal;
        });
    for (int64_t chunk = 0; chunk < spans_.chunks; ++chunk)
      ties -= lists_[chunk].above = smaller<int64_t>(lists_[chunk].above, ties);
    each_chunk_in_parallel(
        spans_, [&](const Span& span, int64_t begin, int64_t end, int64_t chunk) {
          int32_t left = lists_[chunk].above;
          if (!left) return;
          each_inside(span, begin, end, chunk, [&](int32_t key, int64_t word, uint32_t bits) {
            if (key != answer || !left) return;
            while (__builtin_popcount(bits) > left) bits &= ~(0x80000000u >> __builtin_clz(bits));
            span.bits[word] |= bits, left -= __builtin_popcount(bits);
          });
        });
  }

  const Spans spans_;
  const int64_t keep_;
  const Buffer<List> lists_;
  const Buffer<Entry> entries_;
  int32_t low_, high_;
};

}  // namespace
}  // namespace ff
