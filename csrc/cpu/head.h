// Smoothing with the head's own product made here.
#pragma once

#include "cpu/head_product.h"
#include "cpu/smooth.h"

namespace ff {
namespace {

// Fills rows of padded(rank) coordinates. A row that stays put gets only the first, which says so.
template <class E>
void find_coordinates(Projector& project, const Rows<E>& x, const Basis& basis,
                      const Steering& steering, float* coordinates) {
  const int64_t rank = basis.floats.rows, stride = padded(rank);
  const bool lazy = rank > 2 && steering.threshold > 0 && !steering.edit_all;
  project(addresses(x), basis.part(0, lazy ? 1 : rank),
          {clear(coordinates, x.rows * stride), stride});
  Picked moved(0);
  for (int i = 0; lazy && i < x.rows; ++i)
    moved.add_if(is_moved(coordinates[i * stride], steering), i);
  if (!moved.count) return;
  const Buffer<> found(moved.count, rank);
  project(moved.of(x.data, x.stride), basis, {found, rank});
  for (int i = 0; i < moved.count; ++i)
    memcpy(coordinates + moved.places[i] * stride, found + i * rank, rank * sizeof(float));
}

// If no row moves they were not made, and are kept as 0.
inline void keep_directions(const Block& directions, const View& kept) {
  if (kept.data && !directions.rows)
    clear(reinterpret_cast<float*>(kept.data), kept.rows * kept.width);
  keep(kept, 0, directions);
}

// Without draws the rows themselves may be moved, which spares the basis its way through the head.
inline void move_rows(const SmoothHead& job, int64_t top, const Block& copy, const Block& basis,
                      const Block& coordinates) {
  const auto move = [&](int64_t first, int64_t count) {
    const Block own = coordinates.part(first, count);
    const Picked moved = Fates(job, top + first, own).moved_once;
    const Buffer<> weights(count, basis.rows);
    const Addresses<float> rows = moved.of(const_cast<float*>(copy[first]), copy.stride);
    combine(rows.rows, rows.count, weigh(job.steering, moved, own, basis.rows, weights), basis,
            rows.rows);
  };
  in_parallel(copy.rows, basis.rows * copy.width,
              [&](int64_t begin, int64_t end) { each_tile(begin, end, move); });
}

struct HeadInputs {
  HeadInputs(const SmoothHead& job, bool may_pair)
      : form(form_for(job.h, job.weight, may_pair)),
        basis(job.basis, job.h, job.h.rows > kMostRows || (form.paired && job.out.width > 16)),
        center(job.center, Ends::ragged),
        bias(job.bias, Ends::padded) {}

  // Calls body(first, rows) on [begin, end), `size` at a time and in the type that the head takes.
  template <class Body>
  void each_part(const View& h, int64_t begin, int64_t end, int64_t size, bool copied,
                 Body body) const {
    const Reader reader(h, form.paired ? 0 : size, Ends::ragged, copied);
    for (; begin < end; begin += size) {
      const int64_t count = smaller(size, end - begin);
      if (!kHasPairs || !form.paired)
        body(begin, reader.read(begin, count));
      else if constexpr (kHasPairs)
        body(begin, as_stored<Bf16>(h, begin, count));
    }
  }

  const Form form;
  const BasisCopy basis;
  const Matrix center, bias;
};

// Reading the weights costs the most, so many rows and the basis go through them together.
inline void smooth_by_weights(const SmoothHead& job) {
  const int64_t rank = job.basis.rows, width = padded(job.out.width), along = padded(rank);
  const int64_t size = blocks_of(blocks_of(kFewRows, job.h.rows), job.h.rows);
  const HeadInputs m(job, has_draws(job) || rank < job.h.rows);
  const Basis basis = *m.basis;
  const bool moved_first = !has_draws(job) && !m.form.paired && job.out.width > size;
  const Buffer<> found(size, along), logits(size + rank, width);
  const bool copied = moved_first || job.out.width > 16;
  m.each_part(job.h, 0, job.h.rows, size, copied, [&](int64_t top, const auto& h) {
    const Block coordinates{found, h.rows, along, along};
    in_parallel(h.rows, rank * h.width, [&](int64_t begin, int64_t end) {
      Projector project(m.center, h.width, smaller<int64_t>(end - begin, kMostRows));
      each_tile(begin, end, [&](int64_t first, int64_t count) {
        find_coordinates(project, h.part(first, count), basis, job.steering, found + first * along);
      });
    });
    bool moves = h.rows < job.h.rows;  // some other part may
    for (int64_t i = 0; i < h.rows; ++i) moves |= is_moved(*coordinates[i], job.steering);
    if constexpr (sizeof(*h.data) == 4)
      if (moves && moved_first) move_rows(job, top, h, basis.floats, coordinates);
    const int64_t passed = moves && !moved_first ? rank : 0;
    through_head(h, basis.part(0, passed), job.weight, m.form, logits);

    const Block directions{logits + h.rows * width, passed, width, width};
    keep_directions(directions, job.kept.directions);
    const double cost = passed ? cost_of_draws(job, rank) : width * kExpCost;
    in_parallel(h.rows, cost, [&](int64_t begin, int64_t end) {
      float* own = logits + begin * width;
      add_bias(own, end - begin, m.bias);
      Smoother(job, directions, job.kept)
          .smooth_rows(top + begin, own, coordinates.part(begin, end - begin));
    });
  });
}

struct HeadOperands : HeadInputs {
  explicit HeadOperands(const SmoothHead& job)
      : HeadInputs(job, true),
        head(job.weight, form, job.h.rows),
        products(job.basis.rows, padded(job.out.width)),
        directions{products, job.basis.rows, padded(job.out.width), padded(job.out.width)} {
    clear_padding(products, directions.rows, directions.width);
    in_parallel(directions.rows, directions.width * job.h.width, [&](int64_t begin, int64_t end) {
      each_tile(begin, end, [&](int64_t first, int64_t count) {
        head((*basis).part(first, count),
             {products + first * directions.stride, directions.stride});
      });
    });
  }

  const CachedHead head;
  const Buffer<> products;
  const Block directions;
};

// The weights stay in cache, and h is read once.
inline void smooth_by_rows(const SmoothHead& job) {
  const int64_t rank = job.basis.rows, width = padded(job.out.width), along = padded(rank);
  const int64_t size = rows_under(job.weight);
  const auto smooth = [&](const HeadOperands& m, int64_t begin, int64_t end) {
    if (!begin) keep_directions(m.directions, job.kept.directions);
    Smoother smoother(job, m.directions, job.kept);
    Projector project(m.center, width_of(job.h, Ends::ragged), size);
    const Buffer<> logits(size, width), coordinates(size, along);
    const bool worth_aligning =
        m.form.layout == Form::floats && job.out.width > 16 && job.h.width % kLanes;
    m.each_part(job.h, begin, end, size, worth_aligning, [&](int64_t first, const auto& x) {
      clear_padding(logits, x.rows, width);
      m.head(x, {logits, width}, {job.h, first + size, size});
      add_bias(logits, x.rows, m.bias);
      find_coordinates(project, x, *m.basis, job.steering, coordinates);
      smoother.smooth_rows(first, logits, {coordinates, x.rows, along, along});
    });
  };
  const double cost = cost_of_draws(job, rank) + job.h.width * (2.0 + rank + job.out.width);
  // Making the directions takes about as long as a copy of the weights for each eight of them.
  in_parallel_with<HeadOperands>(job, width * job.h.width * (1 + rank / 8.0), job.h.rows, cost,
                                 smooth);
}

void smooth_head(const SmoothHead& job) {
  goes_by_weights(job.h.rows, job.weight) ? smooth_by_weights(job) : smooth_by_rows(job);
}

}  // namespace
}  // namespace ff
