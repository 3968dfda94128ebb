// Checks the arguments of the edit and smoothing kernels, and runs them without the GIL.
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
  prefer_huge_pages(job.out);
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
  job.b = Argument(b, "B").columns(job.a.rows, width);
  job.center = Argument::optional(center, "center").vector(width);
  job.shift = Argument::optional(shift, "shift").vector(width);
  job.gate = Argument::optional(gate, "gate").vector(width);
  job.steering = read_steering(seed, gain, threshold, edit_all, noise);
  job.flags =
      reinterpret_cast<uint8_t*>(Argument::optional(flags, "flags").dense(job.h.rows, Type::u8));
  job.replay = replay && job.flags;
  fill_output(kernels().edit, job);
}

void read_smooth(Smooth& job, py::handle out, Steering steering, int64_t samples,
                 std::string_view aggregate) {
  if (samples < 1) throw py::value_error("samples must be at least 1");
  job.out = Argument(out, "out").rows(kAny, kAny);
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
  read_smooth(job, out, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  read_products(job, logits, coordinates, directions);
  fill_output(kernels().smooth_logits, job);
}

// `out` holds the logits' gradient, and below it the directions' if that is wanted.
void smooth_backward(py::handle out, py::handle grad, py::handle pooled, py::handle logits,
                     py::handle coordinates, py::handle directions, py::handle seed, float gain,
                     float threshold, bool edit_all, float noise, int64_t samples,
                     std::string_view aggregate, bool of_directions) {
  SmoothBackward job;
  read_smooth(job, out, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  job.grad = Argument(grad, "grad").rows(kAny, job.out.width);
  job.pooled = Argument(pooled, "pooled").rows(job.grad.rows, job.out.width);
  const View both = job.out;
  job.out.rows = job.grad.rows;
  read_products(job, logits, coordinates, directions);
  if (both.dims > 1 || !job.out.rows ||
      both.rows != job.out.rows + of_directions * job.directions.rows)
    throw py::value_error("out has the wrong shape");
  if (of_directions) {
    job.of_directions = both;
    job.of_directions.data = row_address(both, job.out.rows);
  }
  fill_output(kernels().smooth_backward, job);
}

void smooth_head(py::handle out, py::handle h, py::handle basis, py::handle center,
                 py::handle weight, py::handle bias, py::handle seed, float gain, float threshold,
                 bool edit_all, float noise, int64_t samples, std::string_view aggregate,
                 const py::args& kept) {
  SmoothHead job;
  read_smooth(job, out, read_steering(seed, gain, threshold, edit_all, noise), samples, aggregate);
  job.h = Argument(h, "h").rows(job.out.rows, kAny);
  job.basis = Argument(basis, "U").columns(kAny, job.h.width);
  job.center = Argument::optional(center, "center").vector(job.h.width);
  job.weight = Argument(weight, "head.weight").rows(job.out.width, job.h.width);
  job.bias = Argument::optional(bias, "head.bias").vector(job.out.width);
  if (kept.size()) {
    if (kept.size() != 3 || job.h.rows > kFewRows)
      throw py::value_error("the three products can be kept only for few rows");
    job.logits = Argument(kept[0], "logits").rows(job.out.rows, job.out.width);
    job.coordinates = Argument(kept[1], "coordinates").rows(job.out.rows, job.basis.rows);
    job.directions = Argument(kept[2], "directions").rows(job.basis.rows, job.out.width);
  }
  fill_output(kernels().smooth_head, job);
}

void head_backward(py::handle out, py::handle grad, py::handle weight) {
  HeadBackward job;
  job.out = Argument(out, "out").rows(kAny, kAny);
  job.grad = Argument(grad, "grad").rows(job.out.rows, kAny);
  const Argument weights(weight, "head.weight");
  weights.require(weights.dims() == 2, "must be a matrix");
  job.weight = weights.rows(job.grad.width, job.out.width);
  fill_output(kernels().head_backward, job);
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
  module.attr("FEW_ROWS") = kFewRows;
  using namespace py::literals;
  module.def("edit", edit, "out"_a, "h"_a, "A"_a, "B"_a, "center"_a, "shift"_a, "gate"_a, "seed"_a,
             "gain"_a, "threshold"_a, "edit_all"_a, "noise"_a, "flags"_a = py::none(),
             "replay"_a = false);
  module.def("smooth_logits", smooth_logits);
  module.def("smooth_backward", smooth_backward);
  module.def("smooth_head", smooth_head);
  module.def("head_backward", head_backward);
  module.def("aggregate", aggregate);
}

}  // namespace ff
