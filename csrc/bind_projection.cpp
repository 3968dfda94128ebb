// Checks the arguments of the edit and smoothing kernels, and runs them without the GIL.
#include <utility>

#include "bindings.h"
#include "cpu/runtime.h"

namespace ff {
namespace {

constexpr int64_t kAny = Argument::kAny;

Pooling read_pooling(std::string_view name) {
  if (name == "probs") return Pooling::probs;
  if (name == "lse") return Pooling::lse;
  if (name == "logits") return Pooling::logits;
  throw py::value_error("aggregate must be 'probs', 'lse' or 'logits'");
}

Steering read_steering(py::handle seed, float gain, float threshold, bool edit_all, float noise) {
  return {gain, threshold, edit_all, noise, Argument::optional(seed, "seed").seed()};
}

template <class Job>
void fill_output(void (*kernel)(const Job&), const Job& job) {
  if (job.out.rows == 0) return;
  const py::gil_scoped_release unlocked;
  prepare_pages(job.out);
  kernel(job);
}

void edit(py::handle out, py::handle h, py::handle a, py::handle b, py::handle center,
          py::handle shift, py::handle gate, py::handle seed, float gain, float threshold,
          bool edit_all, float noise, py::handle flags, bool replay) {
  Edit job;
  job.h = Argument(h, "h").rows(kAny, kAny);
  const int64_t width = job.h.width;
  job.out = Argument(out, "out").rows(job.h.rows, width);
  job.a = Argument(a, "A").columns(kAny, width);
  job.b = b.is(a) ? job.a : Argument(b, "B").columns(job.a.rows, width);
  job.center = Argument::optional(center, "center").vector(width);
  job.shift = Argument::optional(shift, "shift").vector(width);
  job.gate = Argument::optional(gate, "gate").vector(width);
  job.steering = read_steering(seed, gain, threshold, edit_all, noise);
  job.flags =
      reinterpret_cast<uint8_t*>(Argument::optional(flags, "flags").dense(job.h.rows, Type::u8));
  job.replay = replay && job.flags;
  // Handing over the GIL would take longer than the work.
  if (job.h.rows && job.h.rows * width * (job.a.rows + 4) <= 1 << 17) return kernels().edit(job);
  fill_output(kernels().edit, job);
}

void read_smooth(Smooth& job, Steering steering, int64_t samples, std::string_view aggregate) {
  if (samples < 1) throw py::value_error("samples must be at least 1");
  job.steering = steering, job.samples = samples, job.pooling = read_pooling(aggregate);
}

void read_products(SmoothLogits& job, py::handle logits, py::handle coordinates,
                   py::handle directions) {
  job.logits = Argument(logits, "logits").rows(job.out.rows, job.out.width);
  job.coordinates = Argument(coordinates, "coordinates").rows(job.out.rows, kAny);
  job.directions = Argument(directions, "directions").rows(job.coordinates.width, job.out.width);
}

void smooth_logits(py::handle out, py::handle logits, py::handle coordinates, py::handle directions,
                   py::handle seed, float gain, float threshold, bool edit_all, float noise,
                   int64_t samples, std::string_view aggregate) {
  SmoothLogits job;
  read_smooth(job, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  job.out = Argument(out, "out").rows(kAny, kAny);
  read_products(job, logits, coordinates, directions);
  fill_output(kernels().smooth_logits, job);
}

// `out` holds the logits' gradient, and below it the directions' if `of_directions`.
void smooth_backward(py::handle out, py::handle grad, py::handle pooled, py::handle logits,
                     py::handle coordinates, py::handle directions, py::handle seed, float gain,
                     float threshold, bool edit_all, float noise, int64_t samples,
                     std::string_view aggregate, bool of_directions) {
  SmoothBackward job;
  read_smooth(job, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  job.out = job.grad = Argument(grad, "grad").rows(kAny, kAny);
  job.pooled = Argument(pooled, "pooled").rows(job.grad.rows, job.grad.width);
  read_products(job, logits, coordinates, directions);
  const int64_t rows = job.grad.rows, rank = of_directions ? job.directions.rows : 0;
  const Argument both(out, "out");
  const View all = both.matrix(rows + rank, job.grad.width);
  both.require(rows, "has no rows");
  job.out = rows_of(all, 0, rows);
  if (rank) job.of_directions = rows_of(all, rows, rank);
  fill_output(kernels().smooth_backward, job);
}

int64_t kept_floats(int64_t rows, int64_t classes, int64_t rank, bool draws) {
  return rows * (classes + rank) + (draws ? (rows + rank) * classes : 0);
}

Kept read_kept(py::handle kept, const Smooth& job, int64_t rank) {
  const int64_t rows = job.out.rows, classes = job.out.width;
  const int64_t count = kept_floats(rows, classes, rank, has_draws(job));
  float* next = reinterpret_cast<float*>(Argument(kept, "kept").dense(count, Type::f32));
  const auto take = [&](int64_t count, int64_t width) {
    return view_of(std::exchange(next, next + count * width), count, width, width);
  };
  if (!has_draws(job))
    return {take(rows, classes), take(rows, rank), View(),
            view_of(nullptr, rank, classes, classes)};
  return {take(rows, classes), take(rows, rank), take(rows, classes), take(rank, classes)};
}

// Returns the result, and what its gradient needs if `keep`.
py::tuple smooth_head(py::handle h, py::handle weight, py::handle bias, py::handle basis,
                      py::handle center, py::handle seed, float gain, float threshold,
                      bool edit_all, float noise, int64_t samples, std::string_view aggregate,
                      bool keep) {
  SmoothHead job;
  read_smooth(job, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  const Argument rows(h, "h");
  job.h = rows.rows(kAny, kAny);
  job.basis = Argument(basis, "U").columns(kAny, job.h.width);
  job.center = Argument::optional(center, "center").vector(job.h.width);
  job.weight = Argument(weight, "head.weight").matrix(kAny, job.h.width);
  const int64_t classes = job.weight.rows, rank = job.basis.rows;
  job.bias = Argument::optional(bias, "head.bias").vector(classes);
  py::object out = rows.new_rows(classes), kept = py::none();
  job.out = Argument(out, "out").rows(job.h.rows, classes);
  if (keep) {
    kept = rows.new_floats(kept_floats(job.h.rows, classes, rank, has_draws(job)));
    job.kept = read_kept(kept, job, rank);
    prepare_pages(job.kept.pooled), prepare_pages(job.kept.logits);
  }
  fill_output(kernels().smooth_head, job);
  return py::make_tuple(out, kept);
}

// Returns the gradients of h, the weight and the bias, each if `needed`. Only the weight's reads h.
py::tuple smooth_head_backward(py::handle grad, py::handle kept, py::handle h, py::handle weight,
                               py::handle basis, py::handle seed, float gain, float threshold,
                               bool edit_all, float noise, int64_t samples,
                               std::string_view aggregate, const py::tuple& needed) {
  SmoothHeadBackward job;
  read_smooth(job, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  const Argument given(grad, "grad"), head(weight, "head.weight");
  job.grad = given.rows(kAny, kAny);
  const int64_t rows = job.grad.rows, classes = job.grad.width;
  job.weight = head.matrix(classes, kAny);
  const int64_t width = job.weight.width;
  job.basis = Argument(basis, "U").columns(kAny, width);
  job.out = view_of(nullptr, rows, classes, classes);
  const Kept found = read_kept(kept, job, job.basis.rows);
  job.pooled = found.pooled, job.logits = found.logits;
  job.coordinates = found.coordinates, job.directions = found.directions;
  py::object of_h = py::none(), of_weight = py::none(), of_bias = py::none();
  if (needed[0].cast<bool>()) of_h = given.new_rows(width);
  if (needed[1].cast<bool>()) {
    of_weight = head.new_rows(width);
    job.h = Argument(h, "h").rows(rows, width);
  }
  if (needed[2].cast<bool>()) of_bias = given.new_floats(classes);
  job.of_h = Argument::optional(of_h, "of_h").rows(rows, width);
  job.of_weight = Argument::optional(of_weight, "of_weight").rows(classes, width);
  job.of_bias = Argument::optional(of_bias, "of_bias").vector(classes);
  prepare_pages(job.of_h), prepare_pages(job.of_weight);
  fill_output(kernels().smooth_head_backward, job);
  return py::make_tuple(of_h, of_weight, of_bias);
}

void aggregate(py::handle out, py::handle stacked, std::string_view rule) {
  Aggregate job;
  job.out = Argument(out, "out").rows(kAny, kAny);
  const Argument draws(stacked, "stacked");
  job.stacked = draws.rows(kAny, job.out.width);
  draws.require(!job.out.rows || (job.stacked.rows && job.stacked.rows % job.out.rows == 0),
                "has the wrong shape");
  job.pooling = read_pooling(rule);
  fill_output(kernels().aggregate, job);
}

}  // namespace

void bind_projection(py::module_& module) {
  using namespace py::literals;
  module.def("edit", edit, "out"_a, "h"_a, "A"_a, "B"_a, "center"_a, "shift"_a, "gate"_a, "seed"_a,
             "gain"_a, "threshold"_a, "edit_all"_a, "noise"_a, "flags"_a = py::none(),
             "replay"_a = false);
  module.def("smooth_logits", smooth_logits);
  module.def("smooth_backward", smooth_backward);
  module.def("smooth_head", smooth_head);
  module.def("smooth_head_backward", smooth_head_backward);
  module.def("aggregate", aggregate);
}

}  // namespace ff
