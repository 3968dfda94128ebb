// Smoothing from the head's products, and pooling of stacked logits.
#pragma once

#include "cpu/draws.h"
#include "cpu/pool.h"

namespace ff {
namespace {

FF_INLINE void keep(const View& optional, int64_t row, const float* values) {
  if (optional.data) write_row(optional, row, values);
}

// One thread's state.
class Smoother {
 public:
  Smoother(const Smooth& job, const Matrix& directions, int64_t rank, const Kept& kept)
      : job_(job),
        kept_(kept),
        width_(padded(job.out.width)),
        along_(padded(rank)),
        draws_(job, directions),
        pool_(job.out.width, job.pooling) {}

  // Overwrites `logits` and `coordinates`, whose rows are padded and lie end to end.
  void smooth_rows(int64_t first, int64_t count, float* logits, float* coordinates) {
    for (int64_t i = 0, tile = rows_at_once(job_); i < count; i += tile)
      smooth_tile(first + i, smaller(tile, count - i), logits + i * width_,
                  coordinates + i * along_);
  }

  // As many as stay in L1.
  static int64_t rows_at_once(const Smooth& job) { return job.out.width <= 256 ? kTile : 1; }

 private:
  void smooth_tile(int64_t first, int count, float* logits, float* coordinates) {
    static_assert(kTile <= kMostSoftmaxes);
    float* quiet[kTile];
    int64_t quiet_rows[kTile];
    int waiting = 0;
    for (int i = 0; i < count; ++i) {
      float *own = logits + i * width_, *position = coordinates + i * along_;
      const bool noisy = is_noisy(*position, job_.steering);
      keep(kept_.coordinates, first + i, position), keep(kept_.logits, first + i, own);
      if (is_moved(*position, job_.steering)) draws_.start_row(first + i, own, position);
      if (noisy) {
        finish(first + i, pool_draws());
      } else {
        mask_padding(own, job_.out.width);
        quiet[waiting] = own, quiet_rows[waiting++] = first + i;
      }
    }
    if (job_.pooling == Pooling::probs) log_softmax(quiet, waiting, width_);
    for (int i = 0; i < waiting; ++i) finish(quiet_rows[i], quiet[i]);
  }

  const float* pool_draws() {
    if (draws_.suits_lanes()) {
      const int64_t classes = job_.out.width;
      Floats p[kFewClasses], sums[kFewClasses];
      draws_.make_in_lanes(0, sums);
      for (int64_t first = kLanes; first < job_.samples; first += kLanes) {
        draws_.make_in_lanes(first, p);
        for (int64_t c = 0; c < classes; ++c) sums[c] += p[c];
      }
      if (const float* pooled = pool_.from_probabilities(sums, job_.samples)) return pooled;
    }
    return pool_(job_.samples, [&](auto... wanted) { draws_.make(wanted...); });
  }

  FF_INLINE void finish(int64_t row, const float* pooled) const {
    write_row(job_.out, row, pooled);
    keep(kept_.pooled, row, pooled);
  }

  const Smooth& job_;
  const Kept& kept_;
  const int64_t width_, along_;
  Draws draws_;
  Pool pool_;
};

void smooth_logits(const SmoothLogits& job) {
  const Matrix directions(job.directions, job.out.rows > 2 * kTile);
  const int64_t tile = Smoother::rows_at_once(job), along = padded(directions.rows);
  in_parallel(job.out.rows, cost_of_draws(job, directions.rows), [&](int64_t begin, int64_t end) {
    const Kept nothing{};
    Smoother smoother(job, directions, directions.rows, nothing);
    const Buffer<> logits(tile, directions.width), coordinates(tile, along);
    for (; begin < end; begin += tile) {
      const int64_t count = smaller(tile, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        read_row(job.logits, begin + i, logits + i * directions.width);
        read_row(job.coordinates, begin + i, coordinates + i * along);
      }
      smoother.smooth_rows(begin, count, logits, coordinates);
    }
  });
}

void aggregate(const Aggregate& job) {
  const int64_t rows = job.out.rows, samples = job.stacked.rows / rows;
  in_parallel(rows, samples * kExpCost * padded(job.out.width), [&](int64_t begin, int64_t end) {
    Pool pool(job.out.width, job.pooling);
    for (int64_t row = begin; row < end; ++row) {
      const auto make = [&](int64_t first, int count, float* const* draws) {
        for (int i = 0; i < count; ++i) read_row(job.stacked, (first + i) * rows + row, draws[i]);
      };
      write_row(job.out, row, pool(samples, make));
    }
  });
}

}  // namespace
}  // namespace ff
