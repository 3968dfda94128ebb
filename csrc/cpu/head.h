// Smoothing with the head's own product made here, for few rows or a small head.
#pragma once

#include "cpu/smooth.h"

namespace ff {
namespace {

constexpr int64_t kWorthACopy = 256;    // rows for which aligning the weights pays
constexpr int64_t kClassesAtOnce = 32;  // their weights stay in L2 while all the rows pass

// Whether threads should share out the weights, each being read once, and not the rows.
inline bool has_few_rows(int64_t rows, const View& weight) {
  return rows <= kMostRows || (rows <= kFewRows && weight.rows * weight.width > 1 << 17);
}

// Rows at a time: more where each read of the weights is slow, or where the rows are small.
inline int64_t rows_under(const View& weight) {
  const bool small = weight.rows <= 64 && weight.width <= 128;
  return small || weight.rows * weight.width > 1 << 17 ? kMostRows
         : weight.rows * weight.width > 1 << 12        ? 2 * kTile
                                                       : kTile;
}

// out[r] = x[r] @ weight.T, in one pass over the weights. Rows of out are padded with 0.
inline void through_head(const float* const* x, int64_t rows, const View& weight, float* out) {
  const int64_t width = padded(weight.rows), groups = (rows + kMostRows - 1) / kMostRows;
  const int64_t group = ((rows + groups - 1) / groups + 2) / 3 * 3;
  // Weights in 16 bits are converted first, and a pass over few rows should find them in L1.
  const int64_t size =
      rows > kTile ? kClassesAtOnce : 4 * larger<int64_t>(1, kInL1 / 4 / weight.width);
  for (int64_t row = 1; row <= rows; ++row) store(out + row * width - kLanes, Floats{});
  in_parallel(weight.rows, (rows + 4.0) * weight.width, [&](int64_t begin, int64_t end) {
    const Reader weights(weight, smaller(size, end - begin));
    for (; begin < end; begin += size) {
      const Block part = weights.read(begin, smaller(size, end - begin));
      for (int64_t r = 0; r < rows; r += group)
        dots(x + r, smaller(group, rows - r), part, {out + r * width + begin, width},
             {weight, begin + size, r ? 0 : size});
    }
  });
}

// Fills rows of padded(rank) coordinates. A row that does not move gets only its first, which says
// so.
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

// If no row has draws they were not made, and are kept as 0.
inline void keep_directions(const Block& directions, const View& kept) {
  if (kept.data && !directions.rows)
    clear(reinterpret_cast<float*>(kept.data), kept.rows * kept.width);
  keep(kept, 0, directions);
}

inline void add_bias(float* logits, int64_t rows, const Block& bias) {
  for (int64_t i = 0; bias && i < rows; ++i, logits += bias.width)
    add_rows(logits, logits, bias[0], bias.width);
}

// Reading the weights costs the most, so the rows and the basis go through them together.
inline void smooth_few_rows(const SmoothHead& job) {
  const int64_t rows = job.h.rows, rank = job.basis.rows, width = padded(job.out.width),
                along = padded(rank);
  const Matrix basis(job.basis, Ends::ragged), center(job.center, Ends::ragged),
      bias(job.bias, Ends::padded);
  const Matrix h(job.h, Ends::ragged, job.out.width > 16);
  const Buffer<> found(rows, along);
  const Block coordinates{found, rows, along, along};
  Projector project(center, h.width, smaller<int64_t>(rows, kMostRows));
  for (int64_t first = 0; first < rows; first += kMostRows)
    find_coordinates(project, h.part(first, smaller<int64_t>(kMostRows, rows - first)), basis,
                     job.steering, found + first * along);
  bool drawn = false;
  for (int64_t i = 0; i < rows; ++i)
    drawn |= has_draws(job) && is_gated(__builtin_fabsf(*coordinates[i]), job.steering);

  // Without draws the rows themselves are moved, which spares the basis its way through the head.
  const int64_t passed = drawn ? rank : 0, stride = spaced(h.width);
  const Buffer<const float*> x(1, rows + passed);
  for (int64_t i = 0; i < rows + passed; ++i) x[i] = i < rows ? h[i] : basis[i - rows];
  const bool any_moved = !drawn && (!has_draws(job) || job.steering.edit_all);
  const Buffer<> moved(any_moved ? rows : 0, stride),
      weights(any_moved ? smaller<int64_t>(rows, kMostRows) : 0, rank);
  for (int64_t first = 0; any_moved && first < rows; first += kMostRows) {
    const Block own = coordinates.part(first, smaller<int64_t>(kMostRows, rows - first));
    const Picked once = Fates(job, first, own).moved_once;
    weigh(job.steering, once, own, rank, weights);
    const Addresses<float> to = once.of(moved + first * stride, stride);
    combine(once.of(h[first], h.stride).rows, once.count, {weights, rank, 1}, basis, to.rows);
    for (int i = 0; i < once.count; ++i) x[first + once.places[i]] = to.rows[i];
  }

  const Buffer<> logits(rows + passed, width);
  through_head(x, rows + passed, job.weight, logits);
  const Block directions{logits + rows * width, passed, width, width};
  keep_directions(directions, job.kept.directions);
  in_parallel(
      rows, drawn ? cost_of_draws(job, rank) : width * kExpCost, [&](int64_t begin, int64_t end) {
        add_bias(logits + begin * width, end - begin, bias);
        Smoother(job, directions, job.kept)
            .smooth_rows(begin, logits + begin * width, coordinates.part(begin, end - begin));
      });
}

// The weights stay in cache, and h is read once.
inline void smooth_many_rows(const SmoothHead& job) {
  const int64_t rank = job.basis.rows, classes = job.weight.rows, width = padded(classes),
                along = padded(rank);
  // Each sum along a narrow row ends in a slow fold of its lanes. Turned weights need none.
  const bool turned = classes >= 3 * kLanes - 4 && (width - classes) * job.h.width < 32 * classes &&
                      job.h.width <= 256;
  const Matrix weight(turned ? transposed(job.weight) : job.weight,
                      turned ? Ends::padded : Ends::ragged, job.h.rows > kWorthACopy);
  const Matrix basis(job.basis, Ends::ragged, true), center(job.center, Ends::ragged),
      bias(job.bias, Ends::padded);
  const auto multiply = [&](const Block& x, const Block& shift, float* out, Lookahead ahead) {
    if (turned)
      return combine(nullptr, x.rows, {x.data, x.stride, 1, shift.data}, weight,
                     Addresses(out, x.rows, width).rows, ahead);
    for (int i = 1; i <= x.rows; ++i) store(out + i * width - kLanes, Floats{});
    dots(Addresses<const float>(x).rows, x.rows, weight, {out, width}, ahead);
    add_bias(out, x.rows, shift);
  };
  const Buffer<> products(rank, width);
  in_parallel(rank, classes * job.h.width, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kMostRows)
      multiply(basis.part(begin, smaller<int64_t>(kMostRows, end - begin)), {},
               products + begin * width, {});
  });
  const Block directions{products, rank, width, width};
  keep_directions(directions, job.kept.directions);

  const int64_t size = rows_under(job.weight);
  const double cost = cost_of_draws(job, rank) + basis.width * (2.0 + rank + classes);
  in_parallel(job.h.rows, cost, [&](int64_t begin, int64_t end) {
    Smoother smoother(job, directions, job.kept);
    const Reader h(job.h, size, !turned && classes > 16);
    Projector project(center, basis.width, size);
    const Buffer<> logits(size, width), coordinates(size, along);
    for (; begin < end; begin += size) {
      const Block x = h.read(begin, smaller(size, end - begin));
      multiply(x, bias, logits, {job.h, begin + size, size});
      find_coordinates(project, x, basis, job.steering, coordinates);
      smoother.smooth_rows(begin, logits, {coordinates, x.rows, along, along});
    }
  });
}

void smooth_head(const SmoothHead& job) {
  has_few_rows(job.h.rows, job.weight) ? smooth_few_rows(job) : smooth_many_rows(job);
}

}  // namespace
}  // namespace ff
