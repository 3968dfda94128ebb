// The gradient of smoothing. The draws are made again, so the forward pass keeps none of them.
#pragma once

#include "cpu/lanes.h"
#include "cpu/row_gradient.h"

namespace ff {
namespace {

// One thread's state.
class Spreader {
 public:
  Spreader(const SmoothBackward& job, const Block& directions)
      : job_(job),
        rank_(directions.rows),
        width_(directions.width),
        along_(padded(rank_)),
        tile_(smaller(rows_to_smooth(job), job.grad.rows)),
        pooled_(tile_, width_),
        logits_(has_draws(job) * tile_, width_),
        coordinates_(tile_, along_),
        draws_(job, directions),
        lanes_(job, directions, draws_),
        row_gradient_(job, draws_) {}

  // Fills padded rows, end to end, with the logits' gradient, and adds their part of the
  // directions' gradient to `sums`, unless that is null.
  void spread_rows(int64_t first, int64_t count, float* totals, float* const* sums) {
    for (int64_t i = 0; i < count; i += tile_)
      spread_tile(first + i, smaller(tile_, count - i), totals + i * width_, sums);
  }

 private:
  void spread_tile(int64_t first, int64_t count, float* totals, float* const* sums) {
    const Block coordinates{coordinates_, count, along_, along_};
    read_rows(job_.coordinates, first, count, coordinates_, along_);
    read_rows(job_.grad, first, count, totals, width_);
    read_rows(job_.pooled, first, count, pooled_, width_);
    const Fates rows(job_, first, coordinates);
    // The shares of "lse" and "logits" add up to 1, so only the directions' gradient needs each.
    const bool needs_draws = sums || job_.pooling == Pooling::probs;
    if (needs_draws) spread_draws(rows.drawn, totals, coordinates, sums);
    spread_singles(needs_draws ? rows.single : Picked(first, count), count, totals);
    if (sums && rows.moved_once.count) add_to_sums(rows.moved_once, totals, coordinates, sums);
  }

  void spread_draws(const Picked& rows, float* totals, const Block& coordinates,
                    float* const* sums) {
    Picked in_lanes(rows.first);
    for (int r = 0; r < rows.count; ++r) {
      const int64_t place = rows.places[r], at = place * width_;
      read_row(job_.logits, rows.first + place, logits_ + at);
      const bool factored = factor_out(job_, pooled_ + at, totals + at);
      in_lanes.add_if(factored && Lanes::suit(job_), place);
      if (factored && Lanes::suit(job_)) continue;
      draws_.start_row(rows.first, place, coordinates);
      row_gradient_(logits_ + at, pooled_ + at, factored, totals + at, sums);
    }
    for (int r = 0, group = lanes_.rows_at_once(); r < in_lanes.count; r += group) {
      const int count = smaller(group, in_lanes.count - r), *places = in_lanes.places + r;
      lanes_.start(rows.first, places, count, coordinates, {logits_, tile_, width_, width_});
      lanes_.add_gradients({totals, tile_, width_, width_}, sums);
      for (int i = 0; i < count; ++i) lanes_.total(i, totals + places[i] * width_);
    }
  }

  // The softmax of a single draw is exp(pooled), which replaces `pooled` for the whole tile.
  void spread_singles(const Picked& rows, int64_t count, float* totals) {
    if (job_.pooling == Pooling::logits || !rows.count) return;
    float *const pooled = pooled_, scales[kMostRows];
    for (int r = 0; r < rows.count; ++r) {
      const int64_t at = rows.places[r] * width_;
      Floats sum{};
      each_vector(width_, [&](int64_t i) {
        const Floats level = load(pooled + at + i), nan_if_any = level - level;
        const Floats own = level == -kInfinity ? Floats{} : load(totals + at + i) + nan_if_any;
        store(totals + at + i, own), sum += own;
      });
      scales[r] = reduce(sum, kAdd);
    }
    if (job_.pooling == Pooling::lse) return;
    exponentiate_all(pooled, count * width_ / kLanes, Floats{}, pooled);
    for (int r = 0; r < rows.count; ++r)
      each_vector(width_, [=, at = rows.places[r] * width_, scale = scales[r]](int64_t i) {
        store(totals + at + i, load(totals + at + i) - scale * load(pooled + at + i));
      });
  }

  void add_to_sums(const Picked& rows, const float* totals, const Block& coordinates,
                   float* const* sums) const {
    const Buffer<> weights(rows.count, rank_), own(rows.count, width_);
    weigh(job_.steering, rows, coordinates, rank_, weights);
    for (int i = 0; i < rows.count; ++i)
      memcpy(own + i * width_, totals + rows.places[i] * width_, width_ * sizeof(float));
    combine(sums, rank_, {weights, 1, rank_}, Block{own, rows.count, width_, width_}, sums);
  }

  const SmoothBackward& job_;
  const int64_t rank_, width_, along_, tile_;
  const Buffer<> pooled_, logits_, coordinates_;
  Draws draws_;
  Lanes lanes_;
  RowGradient row_gradient_;
};

void smooth_backward(const SmoothBackward& job) {
  const bool summed = job.of_directions.data;
  const Matrix directions(job.directions, Ends::padded, job.out.rows > 2 * kTile);
  const int64_t rows = job.out.rows, rank = directions.rows, width = directions.width,
                stride = spaced(width);
  // Each part has its own sums. The shape fixes their number, so that sums ignore the thread count.
  const double cost = 1.5 * cost_of_draws(job, rank) * rows;
  const int64_t parts =
      summed ? smaller<double>(smaller<int64_t>(rows, 16), 1 + cost / kWorthAThread) : rows;
  const Buffer<> sums(summed ? parts * rank : 0, stride);
  in_parallel(parts, cost / parts, [&](int64_t part, int64_t end) {
    const int64_t tile = smaller(rows_to_smooth(job), rows);
    Spreader spreader(job, directions);
    const Buffer<float*> own(summed, rank);
    const Buffer<> totals(tile, width);
    const auto spread = [&](int64_t first, int64_t last) {
      for (; first < last; first += tile) {
        const int64_t count = smaller(tile, last - first);
        spreader.spread_rows(first, count, totals, own);
        write_rows(job.out, first, count, totals, width);
      }
    };
    if (!summed) return spread(part, end);
    for (; part < end; ++part) {
      for (int64_t j = 0; j < rank; ++j) own[j] = clear(sums + (part * rank + j) * stride, stride);
      spread(part * rows / parts, (part + 1) * rows / parts);
    }
  });
  if (!summed) return;
  for (int64_t part = 1; part < parts; ++part)
    add_rows(sums, sums, sums + part * rank * stride, rank * stride);
  write_rows(job.of_directions, 0, rank, sums, stride);
}

}  // namespace
}  // namespace ff
