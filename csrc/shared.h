// Marks maths that the CPU and the CUDA kernels both compile, so that CPU tests cover it for both.
#pragma once

#ifdef __CUDACC__
#define FF_SHARED __host__ __device__ __forceinline__
#else
#define FF_SHARED inline __attribute__((always_inline))
#endif
