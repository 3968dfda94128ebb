// Checks the arguments of a plain product, and runs it without the GIL.
#include "bindings.h"

namespace ff {

void bind_matmul(py::module_& module) {
  module.def("matmul", [](py::handle out, py::handle a, py::handle b) {
    Matmul job;
    const Argument left(a, "a");
    job.a = left.matrix(Argument::kAny, Argument::kAny);
    left.require(left.type() == Type::f32 && left.count(), "must be float32, and not empty");
    job.b = Argument(b, "b").matrix(job.a.width, Argument::kAny);
    job.out = Argument(out, "out").matrix(job.a.rows, job.b.width);
    const py::gil_scoped_release unlocked;
    kernels().matmul(job);
  });
}

}  // namespace ff
