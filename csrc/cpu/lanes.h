// Softmaxes over few classes, with a vector for each class and a draw in each lane.
#pragma once

#include "cpu/draws.h"

namespace ff {
namespace {

class Lanes {
 public:
  static bool suit(const Smooth& job) {
    return has_draws(job) && job.pooling == Pooling::probs && job.out.width <= kFewClasses;
  }

  Lanes(const Smooth& job, const Block& directions, Draws& draws)
      : draws_(draws),
        directions_(directions),
        samples_(job.samples),
        classes_(job.out.width),
        width_(padded(classes_)),
        each_(lanes_a_row(job.samples)),
        memory_(suit(job) * 5, width_) {
    // `to_rows` also turns the vectors past the last class.
    if (memory_) clear(floats(part(kTerms)), 2 * width_ * kLanes);
  }

  int rows_at_once() const { return kLanes / each_; }

  // Spare lanes repeat the last row, as draws that count for nothing.
  void start(int64_t first, const int* places, int count, const Block& coordinates,
             const Block& logits) {
    for (int lane = 0; lane < kLanes; ++lane)
      places_[lane] = places[smaller(lane >> __builtin_ctz(each_), count - 1)];
    used_ = lane_numbers() < uint32_t(count * each_);
    draws_.start(first, places_, each_, coordinates);
    to_lanes(logits, part(kLogits));
  }

  // Sums each row's softmaxes.
  void add_probabilities() {
    Floats *const totals = cleared_totals(), *const terms = part(kTerms);
    for (int64_t first = 0; first < samples_; first += each_) {
      const Floats scale = make_terms(first);
      for (int64_t c = 0, end = classes_; c < end; ++c) totals[c] += terms[c] * scale;
    }
    to_rows(totals);
  }

  // Sums the gradients of each row's draws, given that of their softmaxes.
  void add_gradients(const Block& of_softmax, float* const* sums) {
    Floats *const totals = cleared_totals(), *const terms = part(kTerms), *const grad = part(kGrad);
    const int64_t classes = classes_;
    to_lanes(of_softmax, grad);
    for (int64_t first = 0; first < samples_; first += each_) {
      const Floats scale = make_terms(first);
      Floats shares[2] = {};
      in_blocks<2>(classes, [&](int64_t c, auto block) FF_INLINED {
        for (int i = 0; i < block.value; ++i) shares[i] += terms[c + i] * grad[c + i];
      });
      const Floats share = (shares[0] + shares[1]) * scale;
      for (int64_t c = 0; c < classes; ++c) {
        const Floats own = terms[c] * (scale * (grad[c] - share));
        terms[c] = own, totals[c] += own;
      }
      if (sums) draws_.add_to_sums(to_rows(terms), sums);
    }
    to_rows(totals);
  }

  // After either of those, the padded total of row i.
  void total(int i, float* to) const {
    const float* rows = floats(part(kRows)) + i * each_ * width_;
    for (int64_t c = 0; c < width_; c += kLanes) {
      Floats sum = load(rows + c);
      for (int lane = 1; lane < each_; ++lane) sum += load(rows + lane * width_ + c);
      store(to + c, sum);
    }
  }

 private:
  enum Part { kLogits, kTerms, kTotals, kGrad, kRows };
  Floats* part(Part name) const { return memory_ + name * width_; }

  // The most that leave few lanes idle. It depends on no row, so neither does the order of a sum.
  static int lanes_a_row(int64_t samples) {
    int each = kLanes;
    while (4 * (-samples & (each - 1)) > samples) each /= 2;
    return each;
  }

  Floats* cleared_totals() const {
    Floats* totals = part(kTotals);
    for (int64_t c = 0, end = classes_; c < end; ++c) totals[c] = Floats{};
    return totals;
  }

  void to_lanes(const Block& tile, Floats* to) const {
    turn_lanes([&](int i) { return tile[places_[i]]; }, classes_, floats(to), kLanes);
  }

  Block to_rows(Floats* from) const {
    turn(floats(from), width_, kLanes, floats(part(kRows)), width_);
    return {floats(part(kRows)), kLanes, width_, width_};
  }

  // Fills the terms of a softmax in each lane, and returns what they are to be multiplied by.
  FF_INLINE Floats make_terms(int64_t first_draw) {
    const Ints live = draws_.make_weights(first_draw) & used_;
    const Floats *const weights = draws_.weights(), *const logits = part(kLogits);
    Floats *const terms = part(kTerms), peak = splat(kLowest);
    const Block directions = directions_;
    const auto move = [&](int64_t c, auto block) FF_INLINED {
      Floats z[block.value];
      FF_UNROLL
      for (int i = 0; i < block.value; ++i) z[i] = logits[c + i];
      for (int64_t j = 0; j < directions.rows; ++j) FF_UNROLL
      for (int i = 0; i < block.value; ++i) z[i] += weights[j] * directions[j][c + i];
      Floats own = z[0];
      FF_UNROLL
      for (int i = 0; i < block.value; ++i) terms[c + i] = z[i], own = larger(z[i], own);
      peak = larger(own, peak);
    };
    int64_t c = 0;
    for (; c + 8 <= classes_; c += 8) move(c, Count<8>{});
    in_blocks<4>(classes_, move, c);
    const Floats sum = exponentiate_all(floats(terms), classes_, peak, floats(terms));
    return live ? 1 / sum : Floats{};
  }

  Draws& draws_;
  const Block& directions_;
  const int64_t samples_, classes_, width_;
  const int each_;
  const Buffer<Floats> memory_;
  int places_[kLanes];
  Ints used_;
};

}  // namespace
}  // namespace ff
