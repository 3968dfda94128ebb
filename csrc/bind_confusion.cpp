// Checks the arguments of the confusion loss, and runs it without the GIL.
#include "bindings.h"
#include "cpu/runtime.h"

namespace ff {
namespace {

// `saved` holds the loss, its two slopes, and then the logsumexp of each row.
Confusion read_job(py::handle saved, py::handle logits, py::handle labels) {
  Confusion job;
  const Argument scores(logits, "logits"), classes(labels, "labels");
  job.logits = scores.rows(Argument::kAny, Argument::kAny);
  const int64_t rows = job.logits.rows, width = job.logits.width;
  scores.require(rows > 0 && width > 1, "must have at least one row and two classes");
  job.labels = reinterpret_cast<int64_t*>(classes.dense(rows, Type::i64));
  uint64_t largest = 0;
  for (int64_t row = 0; row < rows; ++row) largest = std::max<uint64_t>(largest, job.labels[row]);
  if (largest >= static_cast<uint64_t>(width))
    throw py::value_error("labels holds " + std::to_string(static_cast<int64_t>(largest)) +
                          ", but the classes are 0 to " + std::to_string(width - 1));
  job.result = reinterpret_cast<float*>(Argument(saved, "saved").dense(rows + 3, Type::f32));
  job.log_sums = job.result + 3;
  return job;
}

void forward(py::handle saved, py::handle logits, py::handle labels) {
  const Confusion job = read_job(saved, logits, labels);
  const py::gil_scoped_release unlocked;
  kernels().confusion_forward(job);
}

void backward(py::handle out, py::handle logits, py::handle labels, py::handle saved, py::handle grad) {
  Confusion job = read_job(saved, logits, labels);
  job.gradient = Argument(out, "out").rows(job.logits.rows, job.logits.width);
  job.scale = *reinterpret_cast<float*>(Argument(grad, "grad").dense(1, Type::f32));
  const py::gil_scoped_release unlocked;
  prefer_huge_pages(job.gradient);
  kernels().confusion_backward(job);
}

}  // namespace

void bind_confusion(py::module_& module) {
  module.def("confusion_forward", forward);
  module.def("confusion_backward", backward);
}

}  // namespace ff
