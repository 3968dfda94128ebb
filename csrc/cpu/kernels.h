// The CPU kernels' parameters, and the table of kernels that each instruction set provides.
// The PyTorch references in fastforget/ops define what each one computes.
#pragma once

#include "spans.h"

namespace ff {

// What happens to a row along the k directions of an edit.
struct Steering {
  float gain;       // multiplies the row's coordinates
  float threshold;  // rows that score below it are not gated
  bool edit_all;    // rows that are not gated are edited too, without noise
  float noise;      // standard deviation of each draw
  uint64_t seed;
};

struct Edit {
  View out, h;
  View a, b;                 // k rows of d
  View center, shift, gate;  // optional
  Steering steering;
  uint8_t* flags = nullptr;  // optional: receives whether each row was gated
  bool replay = false;       // the flags are given, and take the place of the scores
};

enum class Pooling : int32_t { probs, lse, logits };

// What the gradient of smoothing reads. Without draws, the last two have no data.
struct Kept {
  View pooled, coordinates, logits, directions;
};

struct Smooth {
  View out;
  Steering steering;
  int64_t samples;
  Pooling pooling;
};

// Whether a gated row has several draws. Otherwise every row is its own only one.
static inline bool has_draws(const Smooth& job) {
  return job.steering.noise != 0 && job.samples > 1;
}

struct SmoothLogits : Smooth {
  View logits, coordinates, directions;  // rows x classes, rows x k, k x classes
};

// `out` receives the gradient of the logits.
struct SmoothBackward : SmoothLogits {
  View grad, pooled;
  View of_directions;  // optional
};

struct SmoothHead : Smooth {
  View h, basis, center, weight, bias;  // basis is k rows of d
  Kept kept;                            // optional
};

// Here `out` has a shape and no data.
struct SmoothHeadBackward : SmoothBackward {
  View weight, basis;
  View of_h, of_weight, of_bias;  // each optional
  View h;                         // for `of_weight`
};

struct Aggregate {
  View out, stacked;  // draw i of row r is row `i * out.rows + r` of stacked
  Pooling pooling;
};

struct Confusion {
  View logits, gradient;  // the gradient is absent on the way forward
  const int64_t* labels;  // each one a valid class
  float* log_sums;        // of each row; written forward and read backward
  float* result;          // the loss, and its slopes in the two mean errors
  float scale;            // backward: the gradient that the loss received
};

struct Matmul {
  View out, a, b;  // matrices, a in float32
};

struct Kernels {
  void (*edit)(const Edit&);
  void (*smooth_logits)(const SmoothLogits&);
  void (*smooth_backward)(const SmoothBackward&);
  void (*smooth_head)(const SmoothHead&);
  void (*smooth_head_backward)(const SmoothHeadBackward&);
  void (*aggregate)(const Aggregate&);
  void (*make_mask)(Spans, MaskSettings);
  void (*step)(Spans, StepSettings);
  void (*confusion_forward)(const Confusion&);
  void (*confusion_backward)(const Confusion&);
  void (*matmul)(const Matmul&);
};

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512, kernels_avx512bf16,
    kernels_neon;

}  // namespace ff
