// Checks the arguments of the confusion loss, and runs it without the GIL.
#include "bindings.h"
#include "cpu/runtime.h"

namespace ff {
namespace {

Confusion read_job(py::handle logits, py::handle labels) {
  Confusion job;
  const Argument scores(logits, "logits"), classes(labels, "labels");
  job.logits = scores.rows(Argument::kAny, Argument::kAny);
  const int64_t rows = job.logits.rows, width = job.logits.width;
  scores.require(scores.dims() == 2 && classes.dims() == 1 && rows > 0 && width > 1,
                 "must be a matrix with at least one row and two classes");
  job.labels = reinterpret_cast<int64_t*>(classes.dense(rows, Type::i64));
  uint64_t largest = 0;
  for (int64_t row = 0; row < rows; ++row) largest = std::max<uint64_t>(largest, job.labels[row]);
  if (largest >= static_cast<uint64_t>(width))
    throw py::value_error("labels holds " + std::to_string(static_cast<int64_t>(largest)) +
                          ", but the classes are 0 to " + std::to_string(width - 1));
  return job;
}

// `saved` is a tensor or a bytearray: the loss, its two slopes, then each row's logsumexp.
void use_saved(Confusion& job, py::handle saved) {
  const int64_t count = job.logits.rows + 3;
  const bool bytes = PyByteArray_Check(saved.ptr()) && PyByteArray_Size(saved.ptr()) == 4 * count;
  job.result = reinterpret_cast<float*>(bytes ? PyByteArray_AsString(saved.ptr())
                                              : Argument(saved, "saved").dense(count, Type::f32));
  job.log_sums = job.result + 3;
}

float* one_float(py::handle tensor, const char* name) {
  return reinterpret_cast<float*>(Argument(tensor, name).dense(1, Type::f32));
}

void run_forward(Confusion& job, py::handle saved) {
  use_saved(job, saved);
  const py::gil_scoped_release unlocked;
  kernels().confusion_forward(job);
}

void forward(py::handle saved, py::handle logits, py::handle labels) {
  Confusion job = read_job(logits, labels);
  run_forward(job, saved);
}

// Fills `loss` and returns `saved`, which as a bytearray is cheaper to make than a tensor.
py::bytearray forward_to_loss(py::handle loss, py::handle logits, py::handle labels) {
  Confusion job = read_job(logits, labels);
  py::bytearray saved(nullptr, 4 * (job.logits.rows + 3));
  run_forward(job, saved);
  *one_float(loss, "loss") = job.result[0];
  return saved;
}

void backward(py::handle out, py::handle logits, py::handle labels, py::handle saved,
              py::handle grad) {
  Confusion job = read_job(logits, labels);
  use_saved(job, saved);
  job.gradient = Argument(out, "out").rows(job.logits.rows, job.logits.width);
  job.scale = *one_float(grad, "grad");
  const py::gil_scoped_release unlocked;
  prepare_pages(job.gradient);
  kernels().confusion_backward(job);
}

}  // namespace

void bind_confusion(py::module_& module) {
  module.def("confusion_forward", forward);
  module.def("confusion_loss", forward_to_loss);
  module.def("confusion_backward", backward);
}

}  // namespace ff
