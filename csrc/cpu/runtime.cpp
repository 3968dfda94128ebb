#include "cpu/runtime.h"

#include <sys/mman.h>

#include <new>
#include <stdexcept>

namespace ff {
namespace {

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeTask, void*);
ParallelFor parallel_for = nullptr;
constexpr std::align_val_t kCacheLine{64};

}  // namespace

void use_thread_pool(uintptr_t address) { parallel_for = reinterpret_cast<ParallelFor>(address); }

void run_in_parallel(int64_t count, int64_t grain, RangeTask task, void* context) {
  if (count <= 0) return;
  if (count <= grain || !parallel_for) return task(0, count, context);
  // The only exception that a task can throw is a failed allocation.
  if (parallel_for(0, count, grain, task, context) != 0) throw std::bad_alloc();
}

void* allocate(int64_t count, int64_t size) {
  int64_t bytes;
  if (count < 0 || __builtin_mul_overflow(count, size, &bytes)) throw std::bad_alloc();
  return ::operator new(bytes, kCacheLine);
}

void release(void* memory) { ::operator delete(memory, kCacheLine); }

void prefer_huge_pages([[maybe_unused]] const View& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  // The bytes of the elements never exceed the span of a tensor whose elements do not overlap.
  const uintptr_t bytes = output.rows * output.width * size_of(output.type);
  if (!output.data || bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace ff
