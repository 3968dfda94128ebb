// The gradient of smoothing. The draws are made again, so the forward pass keeps none of them.
//
// Draw z gets q = grad * exp(z - pooled) / samples. For "probs", z is normalised first, and
// softmax(z) * sum(q) is taken off.
#pragma once

#include "cpu/lanes.h"

namespace ff {
namespace {

// One thread's state.
class Spreader {
 public:
  Spreader(const SmoothBackward& job, const Block& directions)
      : job_(job),
        source_(job, directions),
        lanes_(job, directions, source_),
        rank_(directions.rows),
        width_(directions.width),
        along_(padded(rank_)),
        tile_(smaller(rows_to_smooth(job), job.grad.rows)),
        memory_(2 * tile_ + (has_draws(job) ? kLanes + 1 : 0), width_ + kLanes),
        coordinates_(2 * tile_, along_),
        draws_(memory_ + 2 * tile_ * width_, has_draws(job) ? kLanes + 1 : 0, width_ + kLanes) {}

  // Fills padded rows, end to end, with the logits' gradient, and adds their part of the
  // directions' gradient to `sums`, unless that is null.
  void spread_rows(int64_t first, int64_t count, float* totals, float* const* sums) {
    for (int64_t i = 0; i < count; i += tile_)
      spread_tile(first + i, smaller(tile_, count - i), totals + i * width_, sums);
  }

 private:
  template <class Body>
  FF_INLINE void each_vector(Body body) const {
    for (int64_t i = 0, width = width_; i < width; i += kLanes) body(i);
  }

  void spread_tile(int64_t first, int64_t count, float* totals, float* const* sums) {
    float* const pooled = memory_;
    const Block coordinates{coordinates_, count, along_, along_};
    read_rows(job_.coordinates, first, count, coordinates_, along_);
    read_rows(job_.grad, first, count, totals, width_),
        read_rows(job_.pooled, first, count, pooled, width_);
    const Fates rows(job_, first, coordinates);
    // The shares of "lse" and "logits" add up to 1, so only the directions' gradient needs each.
    if (sums || job_.pooling == Pooling::probs)
      spread_draws(rows.drawn, totals, coordinates, sums);
    else
      spread_singles(rows.drawn, count, totals);
    spread_singles(rows.single, count, totals);
    if (!sums || !rows.moved_once.count) return;
    float* weights = coordinates_ + tile_ * along_;
    weigh(job_.steering, rows.moved_once, coordinates, rank_, weights);
    for (int i = 0; i < rows.moved_once.count; ++i)
      memcpy(pooled + i * width_, totals + rows.moved_once.places[i] * width_,
             width_ * sizeof(float));
    combine(sums, rank_, {weights, 1, rank_}, {pooled, rows.moved_once.count, width_, width_},
            sums);
  }

  // The softmax of a single draw is exp(pooled), which replaces `pooled` for the whole tile.
  void spread_singles(const Picked& rows, int64_t count, float* totals) {
    if (job_.pooling == Pooling::logits || !rows.count) return;
    float *const pooled = memory_, scales[kMostRows];
    for (int r = 0; r < rows.count; ++r) {
      const int64_t at = rows.places[r] * width_;
      Floats sum{};
      each_vector([&](int64_t i) {
        const Floats level = load(pooled + at + i), nan_if_any = level - level;
        const Floats own = level == -kInfinity ? Floats{} : load(totals + at + i) + nan_if_any;
        store(totals + at + i, own), sum += own;
      });
      scales[r] = reduce(sum, kAdd);
    }
    if (job_.pooling == Pooling::lse) return;
    exponentiate_all(pooled, count * width_ / kLanes, Floats{}, pooled);
    for (int r = 0; r < rows.count; ++r)
      each_vector([=, at = rows.places[r] * width_, scale = scales[r]](int64_t i) {
        store(totals + at + i, load(totals + at + i) - scale * load(pooled + at + i));
      });
  }

  void spread_draws(const Picked& rows, float* totals, const Block& coordinates,
                    float* const* sums) {
    float* const logits = memory_ + tile_ * width_;
    Picked in_lanes(rows.first);
    for (int r = 0; r < rows.count; ++r) {
      const int place = rows.places[r];
      total_ = totals + place * width_, pooled_ = memory_ + place * width_;
      read_row(job_.logits, rows.first + place, logits + place * width_);
      const bool factored = prepare();
      in_lanes.add_if(factored && Lanes::suit(job_), place);
      if (factored && Lanes::suit(job_)) continue;
      source_.start_row(rows.first, place, coordinates);
      spread_row(logits + place * width_, factored, sums);
    }
    for (int r = 0, group = lanes_.rows_at_once(); r < in_lanes.count; r += group) {
      const int count = smaller(group, in_lanes.count - r), *places = in_lanes.places + r;
      lanes_.start(rows.first, places, count, coordinates, {logits, tile_, width_, width_});
      lanes_.add_gradients({totals, tile_, width_, width_}, sums);
      for (int i = 0; i < count; ++i) lanes_.total(i, totals + places[i] * width_);
    }
  }

  void spread_row(const float* logits, bool factored, float* const* sums) {
    grad_ = static_cast<float*>(memcpy(draws_.rows[kLanes], total_, width_ * sizeof(float)));
    clear(total_, width_);
    for (int64_t first = 0; first < job_.samples; first += kLanes) {
      const int count = smaller<int64_t>(kLanes, job_.samples - first);
      source_.make_rows(logits, first, count, draws_.rows);
      for (int i = 0; i < count; ++i) mask_padding(draws_.rows[i], job_.out.width);
      factored ? to_gradients(count) : to_gradients_in_log_space(count);
      if (sums) source_.add_to_sums({draws_.rows[0], count, width_, width_ + kLanes}, sums);
    }
  }

  // Returns whether exp(z - pooled) may be taken as the softmax times exp(-pooled), which is
  // so unless a probability is near underflow. That factor and 1 / samples go into `total_`.
  bool prepare() {
    float *const total = total_, *const pooled = pooled_, share = 1.0f / job_.samples;
    Floats least{};
    each_vector([&](int64_t i) {
      // A class that is masked in every draw gets no gradient, where -inf - -inf would give NaN.
      const Floats value = load(pooled + i), finite = value == -kInfinity ? Floats{} : value;
      store(pooled + i, finite), least = smaller(finite, least);
    });
    const bool factored = job_.pooling == Pooling::probs && reduce(least, kMin) > -40;
    each_vector([&](int64_t i) {
      store(total + i,
            load(total + i) * (factored ? share * exponential(-load(pooled + i)) : splat(share)));
    });
    return factored;
  }

  // Both turn the draws into their gradients, and add those to `total_`.
  void to_gradients(int count) {
    float *const grad = grad_, *const total = total_;
    in_blocks<4>(count, [&](int64_t first, auto block) FF_INLINED {
      constexpr int N = decltype(block)::value;
      float *z[N], peaks[N], scales[N], shares[N];
      Floats sums[N] = {}, weighted[N] = {};
      FF_UNROLL
      for (int n = 0; n < N; ++n) z[n] = draws_.rows[first + n], peaks[n] = peak_of(z[n], width_);
      each_vector([&](int64_t i) FF_INLINED {
        Floats terms[N];
        FF_UNROLL
        for (int n = 0; n < N; ++n) terms[n] = load(z[n] + i) - peaks[n];
        exponentiate(terms);
        FF_UNROLL
        for (int n = 0; n < N; ++n)
          store(z[n] + i, terms[n]), sums[n] += terms[n], weighted[n] += terms[n] * load(grad + i);
      });
      FF_UNROLL
      for (int n = 0; n < N; ++n) {
        scales[n] = 1 / reduce(sums[n], kAdd);
        shares[n] = reduce(weighted[n], kAdd) * scales[n] * scales[n];
      }
      each_vector([&](int64_t i) FF_INLINED {
        Floats sum = load(total + i), own = load(grad + i);
        FF_UNROLL
        for (int n = 0; n < N; ++n) {
          const Floats q = load(z[n] + i) * (own * scales[n] - shares[n]);
          store(z[n] + i, q), sum += q;
        }
        store(total + i, sum);
      });
    });
  }

  void to_gradients_in_log_space(int count) {
    const Pooling pooling = job_.pooling;
    if (pooling == Pooling::probs) log_softmax(draws_.rows, count, width_);
    const auto part = [&](const float* z, int64_t i) {
      const Floats own = load(grad_ + i);
      return pooling == Pooling::logits ? own : own * exponential(load(z + i) - load(pooled_ + i));
    };
    for (float* const* z = draws_.rows; z < draws_.rows + count; ++z) {
      Floats parts{};
      if (pooling == Pooling::probs) each_vector([&](int64_t i) { parts += part(*z, i); });
      const float share = reduce(parts, kAdd);
      each_vector([&](int64_t i) {
        Floats q = part(*z, i);
        if (pooling == Pooling::probs) q -= share * exponential(load(*z + i));
        store(*z + i, q), store(total_ + i, load(total_ + i) + q);
      });
    }
  }

  const SmoothBackward& job_;
  Draws source_;
  Lanes lanes_;
  const int64_t rank_, width_, along_, tile_;
  const Buffer<> memory_, coordinates_;  // pooled, logits and draws; coordinates and weights
  const Addresses<float> draws_;         // and a row for `grad_`
  float *grad_, *pooled_, *total_;       // of the row whose draws are being made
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
