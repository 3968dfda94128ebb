// The gated low-rank edit. Each tile of rows is scored, edited and written while it is in cache.
#pragma once

#include "cpu/steering.h"

namespace ff {
namespace {

// Whether the d x k matrix whose transpose `view` is can be used where it lies.
inline bool is_stored_ready(const View& view) {
  return view.dims == 1 && is_ready(transposed(view), Ends::ragged);
}

inline bool is_same(const View& a, const View& b) {
  return a.data == b.data && a.type == b.type && a.step == b.step && row_stride(a) == row_stride(b);
}

inline bool is_gated_along_a(const Edit& job) {
  return !job.gate.data && job.steering.threshold > 0;
}

// What every thread reads.
struct EditOperands {
  explicit EditOperands(const Edit& job)
      : as_stored(job.h.rows <= 2 && job.a.rows >= 16 && job.h.width >= kLanes &&
                  is_stored_ready(job.a) && is_same(job.a, job.b)),
        a(as_stored ? transposed(job.a) : job.a, Ends::ragged, job.h.rows > 2 * kTile),
        own_b(is_same(job.a, job.b) ? View() : job.b, Ends::ragged, job.h.rows > 2 * kTile),
        center(job.center, Ends::ragged),
        shift(job.shift, Ends::ragged),
        own_gate(as_stored && is_gated_along_a(job) ? rows_of(job.a, 0, 1) : job.gate,
                 Ends::ragged),
        b(own_b ? own_b : a),
        gate(!as_stored && is_gated_along_a(job) ? a.part(0, 1) : Block(own_gate)) {}

  // a and b are one d x k matrix: for a row or two, transposing it costs the most. That way sums a
  // move before it adds it, so it is not for erasures, whose terms must cancel exactly.
  const bool as_stored;
  const Matrix a, own_b, center, shift, own_gate;
  const Block b, gate;
};

// One thread's state. E is the element of the rows.
template <class E>
class Editor {
 public:
  Editor(const Edit& job, const EditOperands& operands, int64_t capacity)
      : job_(job),
        m_(operands),
        rank_(job.a.rows),
        width_(width_of(job.h, Ends::ragged)),
        project_(m_.center, width_, capacity),
        weights_(capacity, rank_) {}

  // `from` and `to` hold the rows that start at `first`, and may be the same.
  void edit_tile(int64_t first, int count, const E* from, int64_t from_stride, E* to,
                 int64_t to_stride) {
    const Picked moved = pick(first, {from, count, from_stride});
    if (from != to && moved.count < count)
      copy_others(moved, count, from, from_stride, to, to_stride);
    if (!moved.count) return;
    const Addresses<const E> x = moved.of(from, from_stride);
    const Addresses<E> out = moved.of(to, to_stride);
    if (m_.as_stored) return move_as_stored(moved, x, out);
    const int busy = 2 * moved.count > count ? count : 0;  // else there is no time to look ahead
    project_(x, m_.a, {weights_, rank_}, {job_.out, first, busy});
    steer(job_.steering, moved, rank_, {weights_, rank_});
    combine(x.rows, x.count, {weights_, rank_, 1, m_.shift.data}, m_.b, out.rows,
            {job_.h, first + count, busy});
  }

 private:
  Picked pick(int64_t first, const Addresses<const E>& x) {
    const Steering steering = job_.steering;
    const bool replay = job_.replay, signed_score = job_.gate.data;
    uint8_t* flags = job_.flags ? job_.flags + first : nullptr;
    float scores[kMostRows] = {};
    if (m_.gate && !replay) project_(x, m_.gate, {scores, 1});
    Picked moved(first);
    for (int i = 0, count = x.count; i < count; ++i) {
      const bool gated =
          replay ? flags[i]
                 : is_gated(signed_score ? scores[i] : __builtin_fabsf(scores[i]), steering);
      if (flags && !replay) flags[i] = gated;
      moved.add_if(gated | steering.edit_all, i, gated);
    }
    return moved;
  }

  void copy_others(const Picked& moved, int count, const E* from, int64_t from_stride, E* to,
                   int64_t to_stride) const {
    const bool joined = from_stride == width_ && to_stride == width_;
    for (int i = 0, row = 0; i <= moved.count; ++i, ++row) {
      const int end = i < moved.count ? moved.places[i] : count, run = joined ? end - row : 1;
      for (; row < end; row += run)
        memcpy(to + row * to_stride, from + row * from_stride, run * width_ * sizeof(E));
    }
  }

  // The two products change places.
  void move_as_stored(const Picked& moved, const Addresses<const E>& x, const Addresses<E>& out) {
    const Addresses<const float> centered = project_.center(x);
    const Addresses<float> weights(weights_, x.count, rank_);
    combine(nullptr, x.count, {centered.rows[0], spaced(width_), 1}, m_.a, weights.rows);
    steer(job_.steering, moved, rank_, {weights_, rank_});
    const Buffer<> moves(x.count, width_);
    dots<float>(weights.rows, x.count, m_.b, {moves, width_});
    const float one = 1;
    for (int i = 0; i < x.count; ++i)
      combine(x.rows + i, 1, {&one, 0, 0, m_.shift.data}, {moves + i * width_, 1, width_, 0},
              out.rows + i);
  }

  const Edit& job_;
  const EditOperands& m_;
  const int64_t rank_, width_;
  Projector project_;
  const Buffer<> weights_;
};

// Narrow rows share a tile's fixed costs, and a basis that outgrows the cache is read less often.
inline int64_t rows_to_edit(const Edit& job) {
  const int64_t width = job.h.width;
  if (width <= 96) return kMostRows;
  return width <= 192 || job.a.rows * width > 8 * kInL1 ? 2 * kTile : kTile;
}

inline double cost_of_edit(const Edit& job) { return job.h.width * (2.0 * job.a.rows + 4) + 200; }

template <class E>
void edit_where_they_lie(const Edit& job, const EditOperands& operands) {
  const int64_t size = rows_to_edit(job);
  const auto stride = [](const View& view) { return row_stride(view) / int64_t{sizeof(E)}; };
  in_parallel(job.h.rows, cost_of_edit(job), [&](int64_t begin, int64_t end) {
    Editor<E> editor(job, operands, smaller(size, end - begin));
    for (; begin < end; begin += size)
      editor.edit_tile(begin, smaller(size, end - begin),
                       reinterpret_cast<E*>(row_address(job.h, begin)), stride(job.h),
                       reinterpret_cast<E*>(row_address(job.out, begin)), stride(job.out));
  });
}

// For any strides and dtypes, a tile is copied to float32 rows and back.
inline void edit_copies(const Edit& job, const EditOperands& operands) {
  const int64_t size = job.h.width <= 1024 ? kMostRows : 16, stride = spaced(job.h.width);
  in_parallel(job.h.rows, cost_of_edit(job), [&](int64_t begin, int64_t end) {
    const int64_t capacity = smaller(size, end - begin);
    Editor<float> editor(job, operands, capacity);
    const Buffer<> tile(capacity, stride);
    for (; begin < end; begin += size) {
      const int count = smaller(size, end - begin);
      read_rows(job.h, begin, count, tile, stride);
      editor.edit_tile(begin, count, tile, stride, tile, stride);
      write_rows(job.out, begin, count, tile, stride);
    }
  });
}

void edit(const Edit& job) {
  const EditOperands operands(job);
  if (job.h.type != job.out.type || !is_usable(job.h, Ends::ragged) ||
      !is_usable(job.out, Ends::ragged))
    return edit_copies(job, operands);
  if (job.h.type == Type::bf16) return edit_where_they_lie<Half<Type::bf16>>(job, operands);
  if (job.h.type == Type::f16) return edit_where_they_lie<Half<Type::f16>>(job, operands);
  edit_where_they_lie<float>(job, operands);
}

}  // namespace
}  // namespace ff
