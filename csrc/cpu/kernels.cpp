// Compiled once for each instruction set, with FF_KERNELS naming its table.
//
// Everything else here has internal linkage and calls no standard-library template. The linker
// keeps one copy of a shared template, and the copy it keeps may be the AVX-512 one.
#include "cpu/kernels.h"

#include "cpu/confusion.h"
#include "cpu/edit.h"
#include "cpu/head.h"
#include "cpu/head_backward.h"
#include "cpu/mask.h"
#include "cpu/matmul.h"
#include "cpu/smooth.h"
#include "cpu/smooth_backward.h"
#include "cpu/step.h"

namespace ff {

const Kernels FF_KERNELS = {
    edit,
    smooth_logits,
    smooth_backward,
    smooth_head,
    smooth_head_backward,
    aggregate,
    make_mask,
    step,
    confusion_forward,
    confusion_backward,
    matmul,
};

}  // namespace ff
