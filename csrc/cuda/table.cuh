// Launches a kernel over a list of tensors, a block for each chunk.
// The list travels in the kernel's arguments, so a launch needs no copy and can be captured.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "shared.h"

namespace ff {
namespace {

FF_SHARED float exponential(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);  // two instructions; near 0, where it decides a weight, as exact as expf
#else
  return expf(x);
#endif
}
FF_SHARED float square_root(float x) { return sqrtf(x); }

}  // namespace
}  // namespace ff

#include "masks.h"

namespace ff::cuda {
namespace {

constexpr int kThreads = 256;

struct Table {
#if CUDART_VERSION >= 12010
  static constexpr int kCapacity = 248;  // each further launch idles the GPU for microseconds
#else
  static constexpr int kCapacity = 56;  // kernel arguments were limited to 4 KB
#endif
  Span items[kCapacity];
  int count;
};

struct Chunk {
  Span span;
  int64_t number, begin, end;
};

__device__ __forceinline__ Chunk find_chunk(const Table& table) {
  const int64_t number = table.items[0].first_chunk + blockIdx.x;
  int low = 0;
  for (int high = table.count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (table.items[middle].first_chunk <= number)
      low = middle;
    else
      high = middle - 1;
  }
  const Span span = table.items[low];
  const int64_t begin = (number - span.first_chunk) * kChunk;
  return {span, number, begin, begin + kChunk < span.count ? begin + kChunk : span.count};
}

// Neighbouring elements, which a thread loads or stores 16 bytes at a time.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T items[N];
};

__device__ __forceinline__ bool is_aligned(const void* at) {
  return reinterpret_cast<uintptr_t>(at) % 16 == 0;
}

// Calls body(T{}) with the element type of a span.
template <class Body>
__device__ __forceinline__ void with_type(Type type, Body body) {
  if (type == Type::f32)
    body(float{});
  else if (type == Type::bf16)
    body(__nv_bfloat16{});
  else
    body(__half{});
}

#ifdef __CUDACC__  // the tests, which also run these kernels on a CPU, bring their own
template <class Kernel, class... Arguments>
void launch(Kernel kernel, unsigned blocks, void* stream, Arguments... arguments) {
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
}
#endif

// Calls body(table, blocks) until every chunk has had a block.
template <class Body>
void each_table(Spans spans, Body body) {
  Table table{};
  for (int64_t i = 0; i < spans.count; ++i) {
    if (spans.items[i].count) table.items[table.count++] = spans.items[i];
    if (table.count == Table::kCapacity || (table.count && i + 1 == spans.count)) {
      const int64_t end = i + 1 < spans.count ? spans.items[i + 1].first_chunk : spans.chunks;
      body(table, static_cast<unsigned>(end - table.items[0].first_chunk));
      table.count = 0;
    }
  }
}

// Runs `queue` with `device` current, and reports the first error.
template <class Queue>
const char* on_device(int device, Queue queue) {
  int before = device;
  cudaError_t error = cudaGetDevice(&before);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    queue();
    error = cudaGetLastError();
    if (before != device) cudaSetDevice(before);
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace
}  // namespace ff::cuda
