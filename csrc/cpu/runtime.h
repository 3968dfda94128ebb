// Threads and memory for the CPU kernels. Defined once, for the baseline instruction set.
#pragma once

#include <cstdint>

#include "view.h"

namespace ff {

using RangeTask = void (*)(int64_t begin, int64_t end, void* context);

// `address` is that of torch_parallel_for, so that torch.set_num_threads rules these kernels too.
void use_thread_pool(uintptr_t address);
void run_in_parallel(int64_t count, int64_t grain, RangeTask task, void* context);

// Aligned to a cache line; throws std::bad_alloc. A thread releases the latest first.
void* allocate(int64_t count, int64_t size);
void release(void* memory);

// First writes to a large new tensor cost more in page faults than in bandwidth.
void prepare_pages(const View& output);

}  // namespace ff
