#include "cpu/runtime.h"

#include <sys/mman.h>

#include <new>
#include <utility>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

namespace ff {
namespace {

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeTask, void*);
ParallelFor parallel_for = nullptr;
constexpr std::align_val_t kCacheLine{64};
constexpr uintptr_t kSpan = 64 << 10;  // whole pages, at each size that Linux gives them

// Each thread's scratch memory. Asking malloc would take a good part of a small call.
thread_local struct Arena {
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
  static constexpr int64_t kBytes = 0;  // the sanitizer knows the size only of what is allocated
#else
  static constexpr int64_t kBytes = 1 << 20;
#endif
  ~Arena() { ::operator delete(start, kCacheLine); }
  char* start = nullptr;
  int64_t used = 0;
} arena;

// One call maps new pages in half the time of a fault for each. Pages in use are left alone.
[[maybe_unused]] void map_ahead([[maybe_unused]] uintptr_t start, [[maybe_unused]] uintptr_t end) {
#ifdef MADV_POPULATE_WRITE
  const int64_t first = (start + kSpan - 1) / kSpan, count = end / kSpan - first;
  char* spans = reinterpret_cast<char*>(first * kSpan);
  unsigned char in_use;
  if (count <= 0 || mincore(spans + (count - 1) * kSpan, 1, &in_use) || in_use & 1) return;
  const auto map = [](int64_t begin, int64_t end, void* spans) {
    madvise(static_cast<char*>(spans) + begin * kSpan, (end - begin) * kSpan, MADV_POPULATE_WRITE);
  };
  run_in_parallel(count, 4, map, spans);
#endif
}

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
  Arena& own = arena;
  if (bytes > Arena::kBytes - own.used) return ::operator new(bytes, kCacheLine);
  if (!own.start) own.start = static_cast<char*>(::operator new(Arena::kBytes, kCacheLine));
  return own.start + std::exchange(own.used, own.used + (bytes + 63) / 64 * 64);
}

void release(void* memory) {
  Arena& own = arena;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(own.start);
  if (own.start && offset < Arena::kBytes)
    own.used = offset;
  else
    ::operator delete(memory, kCacheLine);
}

void prepare_pages([[maybe_unused]] const View& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  // The bytes of the elements never exceed the span of a tensor whose elements do not overlap.
  const uintptr_t bytes = output.rows * output.width * size_of(output.type);
  if (!output.data || bytes < 4 * kSpan) return;
  const auto start = reinterpret_cast<uintptr_t>(output.data), end = start + bytes;
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = end & -kHugePage;
  if (first >= last) return map_ahead(start, end);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  map_ahead(start, first), map_ahead(last, end);
#endif
}

}  // namespace ff
