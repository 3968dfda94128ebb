// Saliency masks. A thread reads eight neighbours at a time, and so writes whole bytes of the mask.
// The top share is a radix selection, a digit a pass, whose state never leaves the GPU.
#include "cuda/table.cuh"

namespace ff::cuda {
namespace {

constexpr int kDigits = 2048, kChunkWords = kChunk / 32;
using Count = unsigned long long;

struct Selection {
  Count counts[kDigits];
  Count skipped;   // keys known to be above the answer
  int32_t answer;  // the digits found so far
  // One Count for each chunk follows: its ties, and then how many of them it keeps.
  __host__ __device__ Count* ties() { return reinterpret_cast<Count*>(this + 1); }
};

// Four threads share a group of 128 elements; each has one byte's worth of each of its four words.
struct Group {
  int first, count;  // where it starts in the chunk, and the chunk's length
  // The bits of |g|. Past the end they are -1, which as an integer or a NaN passes no test.
  int32_t keys[4][8];

  __device__ int place(int word) const { return first + 32 * word + 8 * (threadIdx.x % 4); }

  template <class T>
  __device__ __forceinline__ void read(const T* values) {
    const auto key = [](T value) { return __float_as_int(static_cast<float>(value)) & 0x7FFFFFFF; };
    if (first + 128 <= count && is_aligned(values)) {
      Pack<T, 8> packs[4];
#pragma unroll
      for (int w = 0; w < 4; ++w)
        packs[w] = *reinterpret_cast<const Pack<T, 8>*>(values + place(w));
      each([&](int w, int i) { keys[w][i] = key(packs[w].items[i]); });
    } else {
      each([&](int w, int i) {
        keys[w][i] = place(w) + i < count ? key(values[place(w) + i]) : -1;
      });
    }
  }

  // Sets the bits for which test(word, i) holds, in a chunk's mask. Returns how many they were.
  template <class Test>
  __device__ __forceinline__ int write(uint32_t* mask, Test test) const {
    uint32_t bytes = 0;
    each([&](int w, int i) {
      if (test(w, i)) bytes |= 1u << (8 * w + i);
    });
#pragma unroll
    for (int w = 0; w < 4; ++w)
      if (first + 32 * w < count) reinterpret_cast<uint8_t*>(mask)[place(w) / 8] = bytes >> 8 * w;
    return __popc(bytes);
  }

  template <class Body>
  static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
#pragma unroll
      for (int w = 0; w < 4; ++w) body(w, i);
  }
};

template <class Body>
__device__ __forceinline__ void each_group(const Chunk& chunk, Body body) {
  Group group;
  group.count = chunk.end - chunk.begin;
  for (group.first = threadIdx.x / 4 * 128; group.first < group.count;
       group.first += 32 * kThreads) {
    with_type(chunk.span.type, [&](auto zero) {
      group.read(reinterpret_cast<const decltype(zero)*>(chunk.span.values) + chunk.begin);
    });
    body(group);
  }
}

template <bool stochastic>
__global__ void __launch_bounds__(kThreads)
    threshold_kernel(const __grid_constant__ Table table, const MaskSettings settings) {
  const Chunk chunk = find_chunk(table);
  const uint64_t seed = stochastic ? *settings.seed : 0;
  const uint32_t surely = __float_as_int(SigmoidBounds(settings.gamma, settings.tau).surely_kept);
  uint32_t* mask = chunk.span.bits + chunk.begin / 32;
  each_group(chunk, [&](const Group& group) {
    uint32_t random[4], largest = 0;
    group.each([&](int w, int i) {
      const uint32_t key = group.keys[w][i];
      largest = key > largest ? key : largest;
    });
    if (!stochastic && largest < surely) return void(group.write(mask, [](int, int) { return true; }));
    group.write(mask, [&](int w, int i) {
      if (stochastic && w == 0)
        mask_words<uint32_t>(random, group.place(0) % 32 + i, chunk.span.index,
                             (chunk.begin + group.first) / 128, seed);
      const float size = __int_as_float(group.keys[w][i]);
      const float value = stochastic ? ((random[w] >> 9) + 0.5f) * 0x1p-23f : size;
      return is_below_sigmoid(value, size, settings.gamma, settings.tau);
    });
  });
}

// Counts the digit at `shift` of the keys whose bits from `known` upwards match the answer.
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ Table table, Selection* state, int shift, int known) {
  __shared__ uint32_t counts[kDigits];
  for (int i = threadIdx.x; i < kDigits; i += kThreads) counts[i] = 0;
  __syncthreads();
  const int32_t answer = state->answer;
  each_group(find_chunk(table), [&](const Group& group) {
    group.each([&](int w, int i) {
      const uint32_t rest = group.keys[w][i] ^ answer;
      if (rest < 1u << known) atomicAdd(counts + (rest >> shift), 1u);
    });
  });
  __syncthreads();
  for (int i = threadIdx.x; i < kDigits; i += kThreads)
    if (counts[i]) atomicAdd(state->counts + i, Count{counts[i]});
}

// The sum of `own` over the threads before this one.
__device__ __forceinline__ Count sum_before(Count own) {
  __shared__ Count sums[kThreads];
  sums[threadIdx.x] = own;
  __syncthreads();
  Count before = 0;
  for (unsigned i = 0; i < threadIdx.x; ++i) before += sums[i];
  return before;
}

// One block finds the digit in which rank `keep` falls, and clears the counts.
__global__ void __launch_bounds__(kThreads) choose_kernel(Selection* state, Count keep, int shift) {
  constexpr int kEach = kDigits / kThreads;
  const int top = kDigits - 1 - threadIdx.x * kEach;
  Count above = state->skipped, own = 0;
  for (int i = 0; i < kEach; ++i) own += state->counts[top - i];
  above += sum_before(own);
  for (int digit = top; digit > top - kEach; --digit) {
    const Count count = state->counts[digit];
    if (above < keep && keep <= above + count)
      state->skipped = above, state->answer |= digit << shift;
    above += count, state->counts[digit] = 0;
  }
}

// Masks the keys above the answer, and notes in `equal` where its ties are.
__global__ void __launch_bounds__(kThreads)
    above_kernel(const __grid_constant__ Table table, Selection* state, uint32_t* equal, bool any) {
  const Chunk chunk = find_chunk(table);
  const int32_t answer = any ? state->answer : INT32_MAX;
  Count ties = 0;
  each_group(chunk, [&](const Group& group) {
    group.write(chunk.span.bits + chunk.begin / 32,
                [&](int w, int i) { return group.keys[w][i] > answer; });
    ties += group.write(equal + chunk.number * kChunkWords,
                        [&](int w, int i) { return group.keys[w][i] == answer; });
  });
  if (ties) atomicAdd(state->ties() + chunk.number, ties);
}

// One block hands the remaining places to the chunks' ties, in order. kChunk stands for all.
__global__ void __launch_bounds__(kThreads)
    share_kernel(Selection* state, Count keep, int64_t chunks) {
  const int64_t each = (chunks + kThreads - 1) / kThreads, begin = threadIdx.x * each;
  const int64_t end = begin + each < chunks ? begin + each : chunks;
  Count own = 0, *ties = state->ties();
  for (int64_t i = begin; i < end; ++i) own += ties[i];
  Count taken = state->skipped + sum_before(own);
  for (int64_t i = begin; i < end; ++i) {
    const Count left = taken < keep ? keep - taken : 0;
    taken += ties[i];
    if (ties[i]) ties[i] = left < ties[i] ? left : kChunk;
  }
}

__global__ void __launch_bounds__(kThreads)
    ties_kernel(const __grid_constant__ Table table, Selection* state, const uint32_t* equal) {
  const Chunk chunk = find_chunk(table);
  int left = static_cast<int>(state->ties()[chunk.number]);
  if (!left) return;
  constexpr int kEach = kChunkWords / kThreads;
  const int first = threadIdx.x * kEach;
  uint32_t words[kEach], own = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const bool inside = chunk.begin + 32 * (first + i) < chunk.end;
    words[i] = inside ? equal[chunk.number * kChunkWords + first + i] : 0, own += __popc(words[i]);
  }
  if (left < kChunk) left -= static_cast<int>(sum_before(own));  // in one chunk at most
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    uint32_t spare = __popc(words[i]) <= left ? 0 : words[i];
    for (int taken = 0; spare && taken < left; ++taken) spare &= spare - 1;
    if (words[i] != spare) chunk.span.bits[chunk.begin / 32 + first + i] |= words[i] ^ spare;
    left -= __popc(words[i]);
  }
}

void top_share(Spans spans, Count keep, Selection* state, void* stream) {
  const auto over_chunks = [&](auto kernel, auto... arguments) {
    each_table(spans, [&](const Table& table, unsigned blocks) {
      launch(kernel, blocks, stream, table, state, arguments...);
    });
  };
  auto* equal = reinterpret_cast<uint32_t*>(state->ties() + spans.chunks);
  cudaMemsetAsync(state, 0, sizeof(Selection) + spans.chunks * sizeof(Count),
                  static_cast<cudaStream_t>(stream));
  bool wide = false;  // in 16 bits the last digit is always 0
  for (int64_t i = 0; i < spans.count; ++i)
    wide |= spans.items[i].count && spans.items[i].type == Type::f32;
  for (int known = 31, shift = 20; shift >= (wide ? 0 : 10); known = shift, shift -= 10) {
    over_chunks(count_kernel, shift, known);
    launch(choose_kernel, 1, stream, state, keep, shift);
  }
  over_chunks(above_kernel, equal, keep > 0);
  launch(share_kernel, 1, stream, state, keep, spans.chunks);
  over_chunks(ties_kernel, equal);
}

}  // namespace

int64_t scratch_bytes(int64_t chunks) {
  return sizeof(Selection) + chunks * (sizeof(Count) + kChunk / 8);
}

const char* make_mask(Spans spans, MaskSettings settings, void* scratch, int device, void* stream) {
  return on_device(device, [&] {
    if (settings.rule == MaskRule::top)
      return top_share(spans, settings.keep, static_cast<Selection*>(scratch), stream);
    const bool stochastic = settings.rule == MaskRule::stochastic;
    each_table(spans, [&](const Table& table, unsigned blocks) {
      launch(stochastic ? threshold_kernel<true> : threshold_kernel<false>, blocks, stream, table,
             settings);
    });
  });
}

}  // namespace ff::cuda
