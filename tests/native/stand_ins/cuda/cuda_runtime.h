// Enough of CUDA to run the kernels' logic on a CPU. Each thread of a block is a coroutine that
// yields at barriers. It shows wrong indices and missing barriers, but not speed.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
struct cudaFuncAttributes {};
template <class Kernel>
void cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline void cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  memset(to, value, size);
}

inline struct Index {
  unsigned x;
} threadIdx, blockIdx;
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int32_t __float_as_int(float x) { return __builtin_bit_cast(int32_t, x); }
inline float __int_as_float(int32_t x) { return __builtin_bit_cast(float, x); }
template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}

namespace emulation {

constexpr unsigned kThreads = 256;
inline ucontext_t scheduler, threads[kThreads];
inline char stacks[kThreads][1 << 15];
inline unsigned arrived, passed;
inline bool finished[kThreads];
inline std::function<void()> body;

inline void run_block() {
  for (unsigned i = 0; i < kThreads; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, threads[i].uc_link = &scheduler;
    makecontext(&threads[i], [] { body(), finished[threadIdx.x] = true; }, 0);
    finished[i] = false;
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x)
      if (!finished[threadIdx.x]) busy = true, swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}

}  // namespace emulation

inline void __syncthreads() {
  using namespace emulation;
  const unsigned before = passed;
  if (++arrived == kThreads) arrived = 0, ++passed;
  while (passed == before) swapcontext(&threads[threadIdx.x], &scheduler);
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, unsigned blocks, void*, Arguments... arguments) {
  emulation::body = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) emulation::run_block();
}
