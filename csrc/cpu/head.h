// Smoothing with the head's own product made here, for few rows or a small head.
#pragma once

#include "cpu/head_product.h"
#include "cpu/smooth.h"

namespace ff {
namespace {

// Fills rows of padded(rank) coordinates. A row that stays put gets only the first, which says so.
inline void find_coordinates(Projector& project, const Block& x, const Block& basis,
                             const Steering& steering, float* coordinates) {
  const int64_t rank = basis.rows, stride = padded(rank);
  const bool lazy = rank > 2 && steering.threshold > 0 && !steering.edit_all;
  project(Addresses<const float>(x), basis.part(0, lazy ? 1 : rank),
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

// Points x at a moved copy, in `spare`, of each row that moves.
inline void move_rows(const SmoothHead& job, const Block& h, const Block& basis,
                      const Block& coordinates, float* spare, const float** x) {
  const int64_t stride = spaced(h.width);
  const auto move = [&](int64_t first, int64_t count) {
    const Block own = coordinates.part(first, count);
    const Picked moved = Fates(job, first, own).moved_once;
    const Buffer<> weights(count, basis.rows);
    const Addresses<float> to = moved.of(spare + first * stride, stride);
    combine(moved.of(h[first], h.stride).rows, moved.count,
            weigh(job.steering, moved, own, basis.rows, weights), basis, to.rows);
    for (int i = 0; i < moved.count; ++i) x[first + moved.places[i]] = to.rows[i];
  };
  in_parallel(h.rows, basis.rows * h.width,
              [&](int64_t begin, int64_t end) { each_tile(begin, end, move); });
}

// Reading the weights costs the most, so the rows and the basis go through them together.
inline void smooth_few_rows(const SmoothHead& job) {
  const int64_t rows = job.h.rows, rank = job.basis.rows;
  const int64_t width = padded(job.out.width), along = padded(rank);
  const Matrix basis(job.basis, Ends::ragged), center(job.center, Ends::ragged);
  const Matrix h(job.h, Ends::ragged, job.out.width > 16), bias(job.bias, Ends::padded);
  const Buffer<> found(rows, along);
  const Block coordinates{found, rows, along, along};
  in_parallel(rows, rank * h.width, [&](int64_t begin, int64_t end) {
    Projector project(center, h.width, smaller<int64_t>(end - begin, kMostRows));
    each_tile(begin, end, [&](int64_t first, int64_t count) {
      find_coordinates(project, h.part(first, count), basis, job.steering, found + first * along);
    });
  });
  bool moves = false;
  for (int64_t i = 0; i < rows; ++i) moves |= is_moved(*coordinates[i], job.steering);

  // Without draws the rows themselves are moved, which spares the basis its way through the head.
  const bool drawn = moves && has_draws(job), moved_first = moves && !drawn;
  const int64_t passed = drawn ? rank : 0;
  const Buffer<const float*> x(1, rows + passed);
  for (int64_t i = 0; i < rows + passed; ++i) x[i] = i < rows ? h[i] : basis[i - rows];
  const Buffer<> moved(moved_first ? rows : 0, spaced(h.width)), logits(rows + passed, width);
  if (moved_first) move_rows(job, h, basis, coordinates, moved, x);
  through_head(x, rows + passed, job.weight, logits);

  const Block directions{logits + rows * width, passed, width, width};
  keep_directions(directions, job.kept.directions);
  const double cost = drawn ? cost_of_draws(job, rank) : width * kExpCost;
  in_parallel(rows, cost, [&](int64_t begin, int64_t end) {
    float* own = logits + begin * width;
    add_bias(own, end - begin, bias);
    Smoother(job, directions, job.kept)
        .smooth_rows(begin, own, coordinates.part(begin, end - begin));
  });
}

struct HeadOperands {
  explicit HeadOperands(const SmoothHead& job)
      : basis(job.basis, Ends::ragged, true),
        center(job.center, Ends::ragged),
        bias(job.bias, Ends::padded),
        head(job.weight, job.h.rows),
        products(basis.rows, padded(job.out.width)),
        directions{products, basis.rows, padded(job.out.width), padded(job.out.width)} {
    in_parallel(basis.rows, directions.width * basis.width, [&](int64_t begin, int64_t end) {
      each_tile(begin, end, [&](int64_t first, int64_t count) {
        head(basis.part(first, count), {}, products + first * directions.stride);
      });
    });
  }

  const Matrix basis, center, bias;
  const CachedHead head;
  const Buffer<> products;
  const Block directions;
};

// The weights stay in cache, and h is read once.
inline void smooth_many_rows(const SmoothHead& job) {
  const int64_t rank = job.basis.rows, width = padded(job.out.width), along = padded(rank);
  const int64_t size = rows_under(job.weight);
  const auto smooth = [&](const HeadOperands& m, int64_t begin, int64_t end) {
    if (!begin) keep_directions(m.directions, job.kept.directions);
    Smoother smoother(job, m.directions, job.kept);
    const Reader h(job.h, size, Ends::ragged, m.head.rereads() && job.h.width % kLanes);
    Projector project(m.center, m.basis.width, size);
    const Buffer<> logits(size, width), coordinates(size, along);
    for (; begin < end; begin += size) {
      const Block x = h.read(job.h, begin, smaller(size, end - begin));
      m.head(x, m.bias, logits, {job.h, begin + size, size});
      find_coordinates(project, x, m.basis, job.steering, coordinates);
      smoother.smooth_rows(begin, logits, {coordinates, x.rows, along, along});
    }
  };
  const double cost = cost_of_draws(job, rank) + job.h.width * (2.0 + rank + job.out.width);
  // Making the directions takes about as long as a copy of the weights for each eight of them.
  in_parallel_with<HeadOperands>(job, width * job.h.width * (1 + rank / 8.0), job.h.rows, cost,
                                 smooth);
}

void smooth_head(const SmoothHead& job) {
  has_few_rows(job.h.rows, job.weight) ? smooth_few_rows(job) : smooth_many_rows(job);
}

}  // namespace
}  // namespace ff
