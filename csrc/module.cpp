// fastforget._C. It includes no torch header, so one binary serves every supported torch.
#include <pybind11/stl.h>

#include "bindings.h"
#include "cpu/runtime.h"

PYBIND11_MODULE(_C, module) {
  module.def("connect", [](pybind11::handle torch, uintptr_t parallel_for) {
    ff::use_torch(torch);
    ff::use_thread_pool(parallel_for);
  });
  module.def("instruction_sets", ff::instruction_sets);
  module.def("instruction_set", ff::instruction_set);
  module.def("use_instruction_set", ff::use_instruction_set);
  ff::bind_projection(module);
  ff::bind_masks(module);
  ff::bind_confusion(module);
  ff::bind_matmul(module);
}
