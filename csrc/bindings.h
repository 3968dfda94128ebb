// Each family of operators adds its functions to the module from a file of its own.
#pragma once

#include "cpu/dispatch.h"
#include "tensor.h"

namespace ff {

void bind_projection(py::module_& module);
void bind_masks(py::module_& module);
void bind_confusion(py::module_& module);
void bind_matmul(py::module_& module);

}  // namespace ff
