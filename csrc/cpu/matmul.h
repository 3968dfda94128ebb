// A plain product in float32, under any strides.
#pragma once

#include "cpu/multiply.h"

namespace ff {
namespace {

constexpr int64_t kPanel = 4 * kLanes;  // columns of b, which stay in cache while a passes

inline View panel_of(View view, int64_t panel) {
  view.data += panel * kPanel * view.step;
  view.width = smaller(kPanel, view.width - panel * kPanel);
  return view;
}

void matmul(const Matmul& job) {
  const int64_t rows = job.a.rows;
  const Weights weights{reinterpret_cast<float*>(job.a.data), row_stride(job.a) / 4,
                        job.a.step / 4};
  const auto fill = [&](int64_t begin, int64_t end) {
    const Buffer<> tile(kMostRows, kPanel);
    for (int64_t panel = begin / rows, top = panel * rows; top < end; ++panel, top += rows) {
      const View b = panel_of(job.b, panel), out = panel_of(job.out, panel);
      const Matrix copy(b, Ends::ragged, true);
      each_tile(larger(begin, top), smaller(end, top + rows), [&](int64_t at, int64_t count) {
        multiply_tile({tile, count, kPanel}, rows, weights.from(at - top, 0), copy.view());
        write_rows(out, at - top, count, tile, kPanel);
      });
    }
  };
  in_parallel(blocks_of(kPanel, job.b.width) * rows, kPanel * job.b.rows, fill);
}

}  // namespace
}  // namespace ff
