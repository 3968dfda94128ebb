// Jobs over a list of tensors, for the CPU and for CUDA. fastforget/ops/mask.py defines them.
#pragma once

#include "view.h"

namespace ff {

// One tensor of a list, with its elements in order in memory.
struct Span {
  char* values;  // the gradient; null skips a step
  char* weights;
  float *first, *second;  // optimiser state
  uint32_t* bits;         // element i is bit i % 32 of word i / 32
  int64_t count;
  int64_t first_chunk;  // in the whole list
  Type type;
  uint32_t index;
};

constexpr int64_t kChunk = 16384;  // elements; a multiple of the 128 that one random call covers

struct Spans {
  const Span* items;
  int64_t count, chunks;
};

enum class MaskRule : int32_t { sigmoid, stochastic, top };

struct MaskSettings {
  MaskRule rule;
  float gamma, tau;
  int64_t keep;  // how many, for the top rule
  const uint64_t* seed;
};

enum class Optimizer : int32_t { plain, momentum, adamw };

struct StepSettings {
  Optimizer kind;
  float lr;            // for AdamW, with the first moment's bias correction
  float weight_decay;  // for AdamW, times the learning rate
  float beta1, one_minus_beta1, beta2, one_minus_beta2, inverse_root_correction, eps;
};

#ifdef FF_CUDA
namespace cuda {
// These queue work on `stream` and never wait for it. They return null or an error's text.
const char* make_mask(Spans spans, MaskSettings settings, void* scratch, int device, void* stream);
const char* step(Spans spans, StepSettings settings, int device, void* stream);
int64_t scratch_bytes(int64_t chunks);
const char* problem(int device);  // null if the kernels can be loaded there
}  // namespace cuda
#endif

}  // namespace ff
