// The gated low-rank edit. Each tile of rows is scored, edited and written while it is in cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/noise.h"
#include "cpu/products.h"

namespace ff {
namespace {

// A NaN score is gated, so that it spreads as it does in h - h U U^T.
FF_INLINE bool is_gated(float score, const Steering& steering) {
  return !(score < steering.threshold);
}

FF_INLINE bool is_moved(float first_coordinate, const Steering& steering) {
  return steering.edit_all || is_gated(__builtin_fabsf(first_coordinate), steering);
}

// The d x k matrix whose transpose `view` is, or nothing unless it can be used where it lies.
inline View untransposed(const View& view) {
  return view.dims == 1 && is_ready(transposed(view)) ? transposed(view) : View();
}

// One thread's state.
class Editor {
 public:
  struct Operands {
    const Matrix &a, &b, &center, &shift, &gate;
    bool as_stored;  // a and b are d x k: for a row or two, transposing them costs the most
  };

  Editor(const Edit& job, Operands operands, int64_t rows)
      : job_(job),
        m_(operands),
        rank_(job.a.rows),
        tile_(job.h, m_.center, smaller<int64_t>(kTile, rows)),
        weights_(kTile, rank_),
        noise_(job.steering.noise != 0, rank_ + 1) {}

  void edit_tile(int64_t first, int count) {
    if (!job_.replay) tile_.read(first, count);
    bool gated[kTile];
    score(first, count, gated);

    const float *raw[kTile], *centered[kTile];
    float* out[kTile];
    int64_t rows[kTile];
    bool noisy[kTile];
    const bool direct = is_ready(job_.out), edit_all = job_.steering.edit_all;
    int edited = 0, done = 0;  // the rows before `done` are copied or listed
    for (int i = 0; i < count; ++i) {
      if (!gated[i] && !edit_all) continue;
      if (done < i) copy_rows(job_.h, job_.out, first + done, i - done, tile_.spare(done));
      done = i + 1;
      if (job_.replay) tile_.read_one(first, i);
      raw[edited] = tile_.raw[i], centered[edited] = tile_.centered[i];
      out[edited] =
          direct ? reinterpret_cast<float*>(row_address(job_.out, first + i)) : tile_.spare(i);
      rows[edited] = first + i, noisy[edited++] = gated[i];
    }

    if (done < count) copy_rows(job_.h, job_.out, first + done, count - done, tile_.spare(done));
    if (!edited) return;
    find_coordinates(centered, edited);
    const float gain = job_.steering.gain;
    for (int64_t i = 0; i < edited * rank_; ++i) weights_[i] *= gain;
    if (job_.steering.noise != 0) add_noise(rows, noisy, edited);
    move_rows(raw, edited, out);
    for (int i = 0; i < edited; ++i) {
      if (m_.shift) add_rows(out[i], out[i], m_.shift[0], m_.shift.width);
      if (!direct) write_row(job_.out, rows[i], out[i]);
    }
  }

 private:
  void score(int64_t first, int count, bool* gated) const {
    if (job_.replay) return void(memcpy(gated, job_.flags + first, count));
    float scores[kTile] = {};
    if (m_.gate) dots(tile_.centered, count, m_.gate, 1, scores, 1);
    for (int i = 0; i < count; ++i)
      gated[i] = is_gated(job_.gate.data ? scores[i] : __builtin_fabsf(scores[i]), job_.steering);
    if (job_.flags) memcpy(job_.flags + first, gated, count);
  }

  void find_coordinates(const float* const* x, int count) {
    if (!m_.as_stored) return dots(x, count, m_.a, rank_, weights_, rank_);
    for (int i = 0; i < count; ++i) {
      float* own = clear(weights_ + i * rank_, rank_);
      combine(&own, 1, {x[i], 0, 1}, m_.a, &own);
    }
  }

  void move_rows(const float* const* x, int count, float* const* out) {
    if (!m_.as_stored) return combine(x, count, {weights_, rank_, 1}, m_.b, out);
    const int64_t width = padded(job_.h.width);
    const Buffer<> move(1, width);
    store(move + width - kLanes, Floats{});
    for (int i = 0; i < count; ++i) {
      const float* own = weights_ + i * rank_;
      dots(&own, 1, m_.b, m_.b.rows, move, 0);
      add_rows(out[i], x[i], move, width);
    }
  }

  // One draw for each noisy row, a row to a lane.
  void add_noise(const int64_t* rows, const bool* noisy, int count) {
    for (int i = 0; i < count;) {
      Bits low{}, high{};
      int owner[kLanes], lanes = 0;
      for (; i < count && lanes < kLanes; ++i)
        if (noisy[i]) low[lanes] = rows[i], high[lanes] = rows[i] >> 32, owner[lanes++] = i;
      if (!lanes) return;
      draw_noise(job_.steering.seed, low, high, Bits{}, rank_, job_.steering.noise, noise_);
      for (int lane = 0; lane < lanes; ++lane)
        for (int64_t j = 0; j < rank_; ++j) weights_[owner[lane] * rank_ + j] += noise_[j][lane];
    }
  }

  const Edit& job_;
  const Operands m_;
  const int64_t rank_;
  Tile tile_;
  Buffer<> weights_;
  Buffer<Floats> noise_;
};

void edit(const Edit& job) {
  const bool reused = job.h.rows > 2 * kTile;
  const bool symmetric = job.a.data == job.b.data && job.a.step == job.b.step &&
                         job.a.type == job.b.type && row_address(job.a, 1) == row_address(job.b, 1);
  const View stored_a = untransposed(job.a), stored_b = untransposed(job.b);
  const bool as_stored = job.h.rows <= 2 && job.a.rows >= 16 && stored_a.data && stored_b.data;
  const Matrix a(as_stored ? stored_a : job.a, reused);
  const Matrix b(symmetric ? View() : as_stored ? stored_b : job.b, reused);
  View direction = job.gate;
  if (!direction.data && job.steering.threshold > 0) direction = job.a, direction.rows = 1;
  const Matrix center(job.center), shift(job.shift), gate(direction);
  const double cost = job.h.width * (2.0 * job.a.rows + 4);
  in_parallel(job.h.rows, cost, [&](int64_t begin, int64_t end) {
    Editor editor(job, {a, symmetric ? a : b, center, shift, gate, as_stored}, end - begin);
    for (; begin < end; begin += kTile)
      editor.edit_tile(begin, smaller<int64_t>(kTile, end - begin));
  });
}

}  // namespace
}  // namespace ff
