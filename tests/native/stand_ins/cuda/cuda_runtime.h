// Enough of CUDA to run the kernels' logic on a CPU. Each thread of a block is a coroutine that
// yields at barriers and ballots. It shows wrong indices and missing barriers, but not speed.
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
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}

namespace emulation {

struct Barrier {
  unsigned arrived = 0, passed = 0;
  uint32_t votes = 0, result = 0;
};

inline ucontext_t scheduler, threads[256];
inline char stacks[256][1 << 15];
inline Barrier block, warps[8];
inline unsigned block_size;
inline bool finished[256];
inline std::function<void()> body;

inline uint32_t wait(Barrier& barrier, unsigned size, uint32_t vote) {
  const unsigned passed = barrier.passed;
  barrier.votes |= vote;
  if (++barrier.arrived == size) barrier = {0, passed + 1, 0, barrier.votes};
  while (barrier.passed == passed) swapcontext(&threads[threadIdx.x], &scheduler);
  return barrier.result;
}

inline void run_block() {
  for (unsigned i = 0; i < block_size; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, threads[i].uc_link = &scheduler;
    makecontext(&threads[i], [] { body(), finished[threadIdx.x] = true; }, 0);
    finished[i] = false;
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x)
      if (!finished[threadIdx.x]) busy = true, swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::block, emulation::block_size, 0); }
inline uint32_t __ballot_sync(unsigned, bool vote) {
  return emulation::wait(emulation::warps[threadIdx.x / 32], 32,
                         uint32_t{vote} << threadIdx.x % 32);
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, unsigned blocks, int threads, void*, Arguments... arguments) {
  emulation::body = [&] { kernel(arguments...); };
  emulation::block_size = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) emulation::run_block();
}
