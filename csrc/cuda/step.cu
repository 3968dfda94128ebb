// Masked optimiser steps. A thread takes 16 bytes of neighbouring weights at a time.
#include <type_traits>

#include "cuda/table.cuh"

namespace ff::cuda {
namespace {

// Steps those of the N weights from `at` whose bits are set.
template <Optimizer kind, class T, int N>
__device__ __forceinline__ void step_pack(const Span& span, const StepSettings& settings,
                                          int64_t at, uint32_t bits) {
  const auto pack = [at](auto* data) -> auto& {
    return *reinterpret_cast<Pack<std::remove_pointer_t<decltype(data)>, N>*>(data + at);
  };
  Pack<T, N> weights = pack(reinterpret_cast<T*>(span.weights));
  const Pack<T, N> gradients = pack(reinterpret_cast<T*>(span.values));
  Pack<float, N> first{}, second{};
  if (kind != Optimizer::plain) first = pack(span.first);
  if (kind == Optimizer::adamw) second = pack(span.second);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (!(bits >> i & 1)) continue;
    float weight = static_cast<float>(weights.items[i]);
    const float gradient = static_cast<float>(gradients.items[i]);
    step_weight<kind>(settings, weight, gradient, first.items[i], second.items[i]);
    weights.items[i] = static_cast<T>(weight);
  }
  pack(reinterpret_cast<T*>(span.weights)) = weights;
  if (kind != Optimizer::plain) pack(span.first) = first;
  if (kind == Optimizer::adamw) pack(span.second) = second;
}

template <Optimizer kind>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ Table table, const StepSettings settings) {
  const Chunk chunk = find_chunk(table);
  const Span& span = chunk.span;
  if (!span.values) return;
  // With the mask at hand, a load of weights does not wait for another load.
  __shared__ uint32_t words[kChunk / 32];
  const int count = chunk.end - chunk.begin;
  for (int i = threadIdx.x; i < kChunk / 32; i += kThreads)
    words[i] = 32 * i < count ? span.bits[chunk.begin / 32 + i] : 0;
  __syncthreads();
  const bool aligned = is_aligned(span.weights) && is_aligned(span.values) &&
                       is_aligned(span.first) && is_aligned(span.second);
  with_type(span.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int N = 16 / sizeof(T);
    const int packed = aligned ? count / N * N : 0;
    // Skipping less than a warp's 512 bytes would save nothing, and make memory merge part-writes.
    for (int at = N * threadIdx.x; at < packed; at += N * kThreads) {
      uint32_t any = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) any |= words[at / (32 * N) * N + i];
      if (any) step_pack<kind, T, N>(span, settings, chunk.begin + at, words[at / 32] >> at % 32);
    }
    for (int at = packed + threadIdx.x; at < count; at += kThreads)
      if (words[at / 32] >> at % 32 & 1) step_pack<kind, T, 1>(span, settings, chunk.begin + at, 1);
  });
}

}  // namespace

const char* problem(int device) {
#if CUDART_VERSION >= 12010
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver < 12010)
    return "the driver predates CUDA 12.1, whose larger kernel arguments this build uses";
#endif
  cudaFuncAttributes attributes;
  return on_device(device,
                   [&] { cudaFuncGetAttributes(&attributes, step_kernel<Optimizer::plain>); });
}

const char* step(Spans spans, StepSettings settings, int device, void* stream) {
  const auto kernel = settings.kind == Optimizer::plain   ? step_kernel<Optimizer::plain>
                      : settings.kind == Optimizer::adamw ? step_kernel<Optimizer::adamw>
                                                          : step_kernel<Optimizer::momentum>;
  return on_device(device, [&] {
    each_table(spans, [&](const Table& table, unsigned blocks) {
      launch(kernel, blocks, stream, table, settings);
    });
  });
}

}  // namespace ff::cuda
