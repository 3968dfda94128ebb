// The gated low-rank edit. Each tile of rows is scored, edited and written while it is in cache.
#pragma once

#include "cpu/steering.h"

namespace ff {
namespace {

inline bool is_same(const View& a, const View& b) {
  return a.data == b.data && a.type == b.type && a.step == b.step && row_stride(a) == row_stride(b);
}

// For very few rows, transposing the basis would cost the most, so both products use it as stored,
// d x k. That sums a move before it adds it, which does for a projection but not for an erasure,
// whose terms must cancel exactly.
inline bool suits_basis_as_stored(const Edit& job) {
  return job.a.rows >= 12 && job.h.rows <= 1 + job.a.rows / 12 && job.h.width >= kLanes &&
         is_same(job.a, job.b) && job.a.dims == 1 && is_usable(transposed(job.a), Ends::ragged);
}

inline bool has_narrow_rows(const Edit& job) { return job.h.width <= 96; }

// Turning takes a copy of the rows, which pays only for narrow ones.
inline Turned turned_if_better(const Edit& job) {
  const bool paired = lies_in_pairs(job.h) && job.a.type == Type::bf16 && !job.center.data;
  const bool better =
      job.h.rows > 2 * kTile && has_narrow_rows(job) && is_better_turned(job.a, paired);
  return {better ? job.a : View(), paired};
}

struct EditOperands {
  explicit EditOperands(const Edit& job)
      : EditOperands(job, suits_basis_as_stored(job), job.h.rows > 2 * kTile) {}

  const bool as_stored;  // then `a` and `b` hold only the gate
  const BasisCopy own_a;
  const Turned turned_a;
  const Matrix own_b, center, shift, own_gate;
  const Basis a, gate;
  const Block b;

 private:
  EditOperands(const Edit& job, bool as_stored, bool reused)
      : as_stored(as_stored),
        own_a(as_stored ? rows_of(job.a, 0, job.steering.threshold > 0) : job.a, job.h, reused),
        turned_a(turned_if_better(job)),
        own_b(is_same(job.a, job.b) ? View() : job.b, Ends::ragged, reused),
        center(job.center, Ends::ragged),
        shift(job.shift, Ends::ragged),
        own_gate(job.gate, Ends::ragged),
        a(*own_a),
        gate(!own_gate && job.steering.threshold > 0 ? a.part(0, 1) : Basis{own_gate}),
        b(own_b ? own_b : a.floats) {}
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
        weights_(capacity, padded(rank_)) {}

  // `from` and `to` hold the rows that start at `first`, and may be the same.
  void edit_tile(int64_t first, int count, const E* from, int64_t from_stride, E* to,
                 int64_t to_stride) {
    const bool all = !m_.gate.floats && !job_.flags;
    const Picked moved = all ? Picked(first, count) : pick(first, {from, count, from_stride});
    if (from != to && moved.count < count)
      copy_others(moved, count, from, from_stride, to, to_stride);
    if (!moved.count) return;
    const Addresses<const E> x = moved.of(from, from_stride);
    const Addresses<E> out = moved.of(to, to_stride);
    if (m_.as_stored) return move_as_stored(moved, x, out);
    const int busy = 2 * moved.count > count ? count : 0;  // else there is no time to look ahead
    const Totals coordinates{weights_, m_.turned_a ? padded(rank_) : rank_};
    if (m_.turned_a)
      project_(x, m_.turned_a, coordinates, {job_.out, first, busy});
    else
      project_(x, m_.a, coordinates, {job_.out, first, busy});
    Weights weights = steer(job_.steering, moved, rank_, coordinates);
    weights.shift = m_.shift.data;
    combine(x.rows, x.count, weights, m_.b, out.rows, {job_.h, first + count, busy});
  }

 private:
  Picked pick(int64_t first, const Addresses<const E>& x) {
    const Steering steering = job_.steering;
    const bool replay = job_.replay, signed_score = job_.gate.data;
    uint8_t* flags = job_.flags ? job_.flags + first : nullptr;
    float scores[kMostRows] = {};
    if (m_.gate.floats && !replay) project_(x, m_.gate, {scores, 1});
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

  void move_as_stored(const Picked& moved, const Addresses<const E>& x, const Addresses<E>& out) {
    const Buffer<> moves(x.count, width_);
    const Block centered = project_.center(x);
    const Addresses<float> weights(weights_, x.count, rank_);
    with_element(job_.a.type, [&](auto element) {
      const auto basis = as_stored<decltype(element)>(transposed(job_.a), 0, width_);
      combine(nullptr, x.count, {centered.data, centered.stride, 1}, basis, weights.rows);
      steer(job_.steering, moved, rank_, {weights_, rank_});
      dots<float>(weights.rows, x.count, basis, {moves, width_});
    });
    const float one = 1;
    for (int i = 0; i < x.count; ++i)
      combine(x.rows + i, 1, {&one, 0, 0, m_.shift.data}, Block{moves + i * width_, 1, width_, 0},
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
  if (has_narrow_rows(job)) return kMostRows;
  return width <= 192 || job.a.rows * width > 8 * kInL1 ? 2 * kTile : kTile;
}

template <class Body>
void share_out_rows(const Edit& job, Body body) {
  const double size = 2.0 * job.a.rows * job.h.width;
  in_parallel_with<EditOperands>(job, size, job.h.rows, size + 4 * job.h.width + 200, body);
}

template <class E>
void edit_where_they_lie(const Edit& job) {
  const int64_t size = rows_to_edit(job);
  const auto stride = [](const View& view) { return row_stride(view) / int64_t{sizeof(E)}; };
  share_out_rows(job, [&](const EditOperands& operands, int64_t begin, int64_t end) {
    Editor<E> editor(job, operands, smaller(size, end - begin));
    for (; begin < end; begin += size)
      editor.edit_tile(begin, smaller(size, end - begin),
                       reinterpret_cast<E*>(row_address(job.h, begin)), stride(job.h),
                       reinterpret_cast<E*>(row_address(job.out, begin)), stride(job.out));
  });
}

// For any strides and dtypes, a tile is copied to float32 rows and back.
inline void edit_copies(const Edit& job) {
  const int64_t size = job.h.width <= 1024 ? kMostRows : 16, stride = spaced(job.h.width);
  share_out_rows(job, [&](const EditOperands& operands, int64_t begin, int64_t end) {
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
  if (job.h.type != job.out.type || !is_usable(job.h, Ends::ragged) ||
      !is_usable(job.out, Ends::ragged))
    return edit_copies(job);
  with_element(job.h.type, [&](auto element) { edit_where_they_lie<decltype(element)>(job); });
}

}  // namespace
}  // namespace ff
