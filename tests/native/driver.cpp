// Runs the kernels on fixed inputs and prints every output, for builds that Python cannot load.
#include <cstdio>
#include <cstring>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime.h"

using namespace ff;

namespace {

uint32_t state = 1;

float random_float() {
  state = state * 1664525 + 1013904223;
  return static_cast<int32_t>(state) * 0x1p-31f;
}

// Random 16-bit values come from random bits under a modest exponent.
struct Array {
  Array(int64_t rows, int64_t width, Type type = Type::f32)
      : bytes(rows * width * size_of(type) + 1) {
    view = {bytes.data(), type, rows, width, size_of(type), 1, {{rows, width * size_of(type)}}};
    for (int64_t i = 0; i < rows * width; ++i) {
      const float value = random_float();
      const uint16_t half =
          type == Type::bf16 ? 0x3E00 | (state >> 16 & 0x81FF) : 0x3000 | (state >> 16 & 0x8FFF);
      if (type == Type::f32)
        memcpy(&bytes[4 * i], &value, 4);
      else
        memcpy(&bytes[2 * i], &half, 2);
    }
  }

  void print(const char* name) const {
    printf("%s %d ", name, static_cast<int>(view.type));
    for (size_t i = 0; i + 1 < bytes.size(); ++i)
      printf("%02x", static_cast<unsigned char>(bytes[i]));
    puts("");
  }

  std::vector<char> bytes;
  View view;
};

#ifdef FF_CUDA
void make_mask(Spans spans, MaskSettings settings) {
  std::vector<uint64_t> scratch(cuda::scratch_bytes(spans.chunks) / 8 + 1, ~0ull);
  cuda::make_mask(spans, settings, scratch.data(), 0, nullptr);
}
void step(Spans spans, StepSettings settings) { cuda::step(spans, settings, 0, nullptr); }
#else
const auto make_mask = FF_KERNELS.make_mask;
const auto step = FF_KERNELS.step;

void row_kernels(Type type, int64_t rows, int64_t d, int64_t rank, int64_t classes) {
  const Steering steering{-0.3f, 0.5f, false, 0.2f, 77};
  Array h(rows, d, type), a(rank, d, d > 99 ? type : Type::f32), b(rank, d, type), vector(1, d),
      out(rows, d, type);
  FF_KERNELS.edit({out.view, h.view, a.view, b.view, vector.view, vector.view, View(), steering});
  out.print("edit");
  const auto channels_first = [&](View view) {
    view.step = rows * size_of(type), view.leading[0].stride = size_of(type);
    return view;
  };
  FF_KERNELS.edit({channels_first(out.view), channels_first(h.view), a.view, b.view, View(), View(),
                   vector.view, steering});
  out.print("edit");
  Array weight(classes, d, type), bias(1, classes), logits(rows, classes, type),
      stacked(19 * rows, classes, type), given(rows, classes, type), grad(rows, classes, type);
  for (const Pooling pooling : {Pooling::probs, Pooling::lse, Pooling::logits}) {
    FF_KERNELS.smooth_head({{logits.view, steering, 37, pooling},
                            h.view,
                            a.view,
                            vector.view,
                            weight.view,
                            bias.view});
    logits.print("smooth");
    Array coordinates(rows, rank), directions(rank, classes), spread(rows, classes),
        sums(rank, classes);
    const SmoothLogits forward{
        {spread.view, steering, 21, pooling}, given.view, coordinates.view, directions.view};
    FF_KERNELS.smooth_logits(forward);
    SmoothHeadBackward back{{forward, grad.view, spread.view}, weight.view, a.view, out.view};
    back.out.data = nullptr;
    FF_KERNELS.smooth_head_backward(back);
    out.print("smooth_head_backward");
    Array of_weight(classes, d, type), of_bias(1, classes);
    back.of_weight = of_weight.view, back.of_bias = of_bias.view, back.h = h.view;
    FF_KERNELS.smooth_head_backward(back);
    for (const Array* each : {&out, &of_weight, &of_bias}) each->print("smooth_head_backward");
    back.out = spread.view, back.of_directions = sums.view;
    FF_KERNELS.smooth_backward(back);
    spread.print("smooth_backward"), sums.print("smooth_backward");
    FF_KERNELS.aggregate({logits.view, stacked.view, pooling});
    logits.print("aggregate");
  }
  std::vector<int64_t> labels(rows);
  for (int64_t row = 0; row < rows; ++row) labels[row] = row * 7 % classes;
  Array scores(rows, classes, type), saved(1, rows + 3);
  float* result = reinterpret_cast<float*>(saved.view.data);
  const Confusion job{scores.view, logits.view, labels.data(), result + 3, result, 50};
  FF_KERNELS.confusion_forward(job);
  FF_KERNELS.confusion_backward(job);
  saved.print("loss"), logits.print("gradient");
}
#endif

// More tensors than one CUDA launch takes, with empty ones and one of several chunks.
void list_kernels() {
  state = 2;
  std::vector<Array> arrays;
  std::vector<Span> items;
  std::vector<uint32_t> bits(4000);
  arrays.reserve(4 * 60);
  int64_t words = 0, chunks = 0, total = 0;
  for (uint32_t i = 0; i < 60; ++i) {
    const int64_t count = i == 4 ? 2 * kChunk + 77 : i == 9 ? 0 : 1 + i * i % 301;
    const Type type = static_cast<Type>(i % 3);
    const auto add = [&](Type own) { return arrays.emplace_back(1, count, own).view.data; };
    items.push_back({add(type), add(type), reinterpret_cast<float*>(add(Type::f32)),
                     reinterpret_cast<float*>(add(Type::f32)), &bits[words], count, chunks, type,
                     i});
    for (int64_t j = 0; j < count; ++j)
      items[i].second[j] = 0.5f + items[i].second[j] * items[i].second[j];
    words += (count + 31) / 32, chunks += (count + kChunk - 1) / kChunk, total += count;
  }
  const Spans spans{items.data(), 60, chunks};
  const uint64_t seed = 0x123456789ABCDEF;
  const MaskSettings masks[] = {{MaskRule::top, 0, 0, 0, nullptr},
                                {MaskRule::top, 0, 0, total / 3, nullptr},
                                {MaskRule::sigmoid, 3, 0.7f, 0, nullptr},
                                {MaskRule::stochastic, 3, 0.7f, 0, &seed}};
  for (const MaskSettings& settings : masks) {
    make_mask(spans, settings);
    printf("mask 5 ");
    for (int64_t i = 0; i < words; ++i) printf("%08x", bits[i]);
    puts("");
  }
  for (const Optimizer kind : {Optimizer::plain, Optimizer::momentum, Optimizer::adamw})
    step(spans, {kind, 0.1f, 0.01f, 0.9f, 0.1f, 0.99f, 0.01f, 1.2f, 1e-8f});
  for (const Array& array : arrays)
    if (array.view.width) array.print("step");
}

}  // namespace

int main() {
  list_kernels();
#ifndef FF_CUDA
  for (const Type type : {Type::f32, Type::bf16, Type::f16}) {
    row_kernels(type, 2, 64, 16, 5), row_kernels(type, 29, 77, 5, 48),
        row_kernels(type, 131, 7, 3, 83), row_kernels(type, 3, 21, 2, 290),
        row_kernels(type, 50, 101, 7, 19);
  }
#endif
}
