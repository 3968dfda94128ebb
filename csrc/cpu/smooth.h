// Smoothing from the head's products, and pooling of stacked logits.
#pragma once

#include "cpu/lanes.h"
#include "cpu/pool.h"

namespace ff {
namespace {

FF_INLINE void keep(const View& optional, int64_t first, const Block& rows) {
  if (optional.data) write_rows(optional, first, rows.rows, rows.data, rows.stride);
}

// One thread's state. Without directions, the rows were moved before the head.
class Smoother {
 public:
  Smoother(const Smooth& job, const Block& directions, const Kept& kept)
      : job_(job),
        kept_(kept),
        directions_(directions),
        width_(padded(job.out.width)),
        weights_(smaller(rows_to_smooth(job), job.out.rows), directions.rows),
        draws_(job, directions),
        lanes_(job, directions, draws_),
        pool_(directions.rows && has_draws(job) ? job.out.width : 0, job.pooling) {}

  // Overwrites `logits`, whose rows are padded and lie end to end.
  void smooth_rows(int64_t first, float* logits, const Block& coordinates) {
    for (int64_t i = 0, tile = rows_to_smooth(job_); i < coordinates.rows; i += tile)
      smooth_tile(first + i, logits + i * width_,
                  coordinates.part(i, smaller(tile, coordinates.rows - i)));
  }

 private:
  void smooth_tile(int64_t first, float* logits, const Block& coordinates) {
    const Block tile{logits, coordinates.rows, width_, width_};
    keep(kept_.coordinates, first, coordinates), keep(kept_.logits, first, tile);
    const Fates rows(job_, first, coordinates);
    if (const int64_t rank = directions_.rows; rank && rows.moved_once.count) {
      const Weights weights = weigh(job_.steering, rows.moved_once, coordinates, rank, weights_);
      const Addresses<float> moved = rows.moved_once.of(logits, width_);
      combine(moved.rows, moved.count, weights, directions_, moved.rows);
    }
    if (job_.pooling == Pooling::probs) {
      static_assert(kMostRows <= kMostSoftmaxes);
      const Addresses<float> single = rows.single.of(logits, width_);
      for (int i = 0; i < single.count; ++i) mask_padding(single.rows[i], job_.out.width);
      log_softmax(single.rows, single.count, width_);
    }
    pool_draws(rows.drawn, logits, tile, coordinates);
    keep(job_.out, first, tile), keep(kept_.pooled, first, tile);
  }

  void pool_draws(const Picked& rows, float* results, const Block& logits,
                  const Block& coordinates) {
    const bool in_lanes = Lanes::suit(job_);
    const int group = lanes_.rows_at_once();
    for (int i = 0; i < rows.count; ++i) {
      const int place = rows.places[i], member = i & (group - 1);
      const float* pooled = nullptr;
      if (in_lanes) {
        if (!member) {
          lanes_.start(rows.first, rows.places + i, smaller(group, rows.count - i), coordinates,
                       logits);
          lanes_.add_probabilities();
        }
        pooled =
            pool_.from_probabilities(job_.samples, [&](float* to) { lanes_.total(member, to); });
      }
      if (!pooled) {
        draws_.start_row(rows.first, place, coordinates);
        pooled = pool_(job_.samples,
                       [&](auto... wanted) { draws_.make_rows(logits[place], wanted...); });
      }
      memcpy(results + place * width_, pooled, width_ * sizeof(float));
    }
  }

  const Smooth& job_;
  const Kept& kept_;
  const Block& directions_;
  const int64_t width_;
  const Buffer<> weights_;
  Draws draws_;
  Lanes lanes_;
  Pool pool_;
};

void smooth_logits(const SmoothLogits& job) {
  const Matrix directions(job.directions, Ends::padded, job.out.rows > 2 * kTile);
  const int64_t tile = rows_to_smooth(job), along = padded(directions.rows);
  in_parallel(job.out.rows, cost_of_draws(job, directions.rows), [&](int64_t begin, int64_t end) {
    const Kept nothing{};
    Smoother smoother(job, directions, nothing);
    const Buffer<> logits(tile, directions.width), coordinates(tile, along);
    for (; begin < end; begin += tile) {
      const int64_t count = smaller(tile, end - begin);
      read_rows(job.logits, begin, count, logits, directions.width);
      read_rows(job.coordinates, begin, count, coordinates, along);
      smoother.smooth_rows(begin, logits, {coordinates, count, along, along});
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
