// Saliency masks. A warp takes 128 elements at a time, and each ballot is one word of the mask.
// The top share is a radix selection in three digits whose state never leaves the GPU.
#include "cuda/table.cuh"

namespace ff::cuda {
namespace {

constexpr int kDigits = 2048;
using Count = unsigned long long;

struct Selection {
  Count counts[kDigits];
  Count skipped;    // keys known to be above the answer
  uint32_t answer;  // the digits found so far
  // One Count for each chunk follows: its ties, and then how many of them it keeps.
  __host__ __device__ Count* ties() { return reinterpret_cast<Count*>(this + 1); }
};

// Calls body(word, keys, live) with this lane's element of four words. A key is the bits of |g|.
template <class Body>
__device__ __forceinline__ void each_group(const Chunk& chunk, int warp, int warps, Body body) {
  with_type(chunk.span.type, [&](auto zero) {
    const auto* values = reinterpret_cast<const decltype(zero)*>(chunk.span.values);
    for (int64_t first = chunk.begin + 128 * warp; first < chunk.end; first += 128 * warps) {
      uint32_t keys[4];
      bool live[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t at = first + 32 * i + threadIdx.x % 32;
        live[i] = at < chunk.end;
        keys[i] = live[i] ? __float_as_uint(static_cast<float>(values[at])) & 0x7FFFFFFF : 0;
      }
      body(first / 32, keys, live);
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    threshold_kernel(const __grid_constant__ Table table, const MaskSettings settings) {
  const Chunk chunk = find_chunk(table);
  const uint32_t lane = threadIdx.x % 32;
  const bool stochastic = settings.rule == MaskRule::stochastic;
  each_group(chunk, threadIdx.x / 32, kWarps, [&](int64_t word, auto& keys, auto& live) {
    uint32_t random[4] = {};
    if (stochastic) mask_words(random, lane, chunk.span.index, word / 4, *settings.seed);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float size = __uint_as_float(keys[i]);
      const float value = stochastic ? ((random[i] >> 9) + 0.5f) * 0x1p-23f : size;
      const bool kept = live[i] && value < sigmoid_threshold(size, settings.gamma, settings.tau);
      const uint32_t bits = __ballot_sync(kWholeWarp, kept);
      if (lane == 0 && live[i]) chunk.span.bits[word + i] = bits;
    }
  });
}

// Counts the digit at `shift` of the keys whose bits from `known` upwards match the answer.
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ Table table, Selection* state, int shift, int known) {
  __shared__ uint32_t counts[kDigits];
  for (int i = threadIdx.x; i < kDigits; i += kThreads) counts[i] = 0;
  __syncthreads();
  const uint32_t answer = state->answer;
  each_group(find_chunk(table), threadIdx.x / 32, kWarps, [&](int64_t, auto& keys, auto& live) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (live[i] && keys[i] >> known == answer >> known)
        atomicAdd(counts + ((keys[i] ^ answer) >> shift), 1u);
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

__global__ void __launch_bounds__(kThreads)
    above_kernel(const __grid_constant__ Table table, Selection* state, bool keep_any) {
  const Chunk chunk = find_chunk(table);
  const uint32_t answer = state->answer, lane = threadIdx.x % 32;
  Count ties = 0;
  each_group(chunk, threadIdx.x / 32, kWarps, [&](int64_t word, auto& keys, auto& live) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits = __ballot_sync(kWholeWarp, keep_any && live[i] && keys[i] > answer);
      ties += __popc(__ballot_sync(kWholeWarp, live[i] && keys[i] == answer));
      if (lane == 0 && live[i]) chunk.span.bits[word + i] = bits;
    }
  });
  if (lane == 0 && ties) atomicAdd(state->ties() + chunk.number, ties);
}

// One block hands the remaining places to the chunks' ties, in order.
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
    if (left < ties[i]) ties[i] = left;
  }
}

// One warp a chunk, since order matters. Nearly every chunk returns at once.
__global__ void ties_kernel(const __grid_constant__ Table table, Selection* state) {
  const Chunk chunk = find_chunk(table);
  int left = static_cast<int>(state->ties()[chunk.number]);
  if (!left) return;
  const uint32_t answer = state->answer, lane = threadIdx.x;
  each_group(chunk, 0, 1, [&](int64_t word, auto& keys, auto& live) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool equal = live[i] && keys[i] == answer;
      const uint32_t all = __ballot_sync(kWholeWarp, equal);
      const uint32_t bits =
          __ballot_sync(kWholeWarp, equal && __popc(all & ((1u << lane) - 1)) < left);
      if (lane == 0 && bits) chunk.span.bits[word + i] |= bits;
      left -= __popc(bits);
    }
  });
}

void top_share(Spans spans, Count keep, Selection* state, void* stream) {
  const auto over_chunks = [&](auto kernel, int threads, auto... arguments) {
    each_table(spans, [&](const Table& table, unsigned blocks) {
      launch(kernel, blocks, threads, stream, table, state, arguments...);
    });
  };
  cudaMemsetAsync(state, 0, scratch_bytes(spans.chunks), static_cast<cudaStream_t>(stream));
  int known = 31;
  for (const int shift : {20, 10, 0}) {
    over_chunks(count_kernel, kThreads, shift, known);
    launch(choose_kernel, 1, kThreads, stream, state, keep, shift);
    known = shift;
  }
  over_chunks(above_kernel, kThreads, keep > 0);
  launch(share_kernel, 1, kThreads, stream, state, keep, spans.chunks);
  over_chunks(ties_kernel, 32);
}

}  // namespace

int64_t scratch_bytes(int64_t chunks) { return sizeof(Selection) + chunks * sizeof(Count); }

const char* make_mask(Spans spans, MaskSettings settings, void* scratch, int device, void* stream) {
  return on_device(device, [&] {
    if (settings.rule == MaskRule::top)
      return top_share(spans, settings.keep, static_cast<Selection*>(scratch), stream);
    each_table(spans, [&](const Table& table, unsigned blocks) {
      launch(threshold_kernel, blocks, kThreads, stream, table, settings);
    });
  });
}

}  // namespace ff::cuda
