// Masked optimiser steps. A thread takes four neighbouring weights, in one load where it can.
#include "cuda/table.cuh"

namespace ff::cuda {
namespace {

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T items[4];
};

template <class T>
__device__ __forceinline__ bool is_whole(const T* at, int64_t left) {
  return left >= 4 && reinterpret_cast<uintptr_t>(at) % sizeof(Four<T>) == 0;
}

template <class T>
__device__ __forceinline__ Four<T> load(const T* from, int64_t left) {
  if (is_whole(from, left)) return *reinterpret_cast<const Four<T>*>(from);
  Four<T> four{};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < left) four.items[i] = from[i];
  return four;
}

template <class T>
__device__ __forceinline__ void store(T* to, int64_t left, Four<T> four) {
  if (is_whole(to, left)) {
    *reinterpret_cast<Four<T>*>(to) = four;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < left) to[i] = four.items[i];
}

template <Optimizer kind>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ Table table, const StepSettings settings) {
  const Chunk chunk = find_chunk(table);
  const Span& span = chunk.span;
  if (!span.values) return;
  with_type(span.type, [&](auto zero) {
    using T = decltype(zero);
    for (int64_t at = chunk.begin + 4 * threadIdx.x; at < chunk.end; at += 4 * kThreads) {
      const uint32_t bits = span.bits[at / 32] >> at % 32 & 15;
      if (!bits) continue;
      const int64_t left = chunk.end - at;
      T* place = reinterpret_cast<T*>(span.weights) + at;
      Four<T> weights = load(place, left);
      const Four<T> gradients = load(reinterpret_cast<const T*>(span.values) + at, left);
      Four<float> first{}, second{};
      if (kind != Optimizer::plain) first = load(span.first + at, left);
      if (kind == Optimizer::adamw) second = load(span.second + at, left);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!(bits >> i & 1)) continue;
        float weight = static_cast<float>(weights.items[i]);
        const float gradient = static_cast<float>(gradients.items[i]);
        step_weight<kind>(settings, weight, gradient, first.items[i], second.items[i]);
        weights.items[i] = static_cast<T>(weight);
      }
      store(place, left, weights);
      if (kind != Optimizer::plain) store(span.first + at, left, first);
      if (kind == Optimizer::adamw) store(span.second + at, left, second);
    }
  });
}

}  // namespace

const char* problem(int device) {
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
      launch(kernel, blocks, kThreads, stream, table, settings);
    });
  });
}

}  // namespace ff::cuda
