// Masked optimiser steps in one pass. Whatever lies outside the mask keeps its bits.
#pragma once

#include "cpu/chunks.h"

namespace ff {
namespace {

template <Optimizer kind, Type T>
FF_INLINE void step_vector(const StepSettings& settings, uint32_t bits, char* weights,
                           const char* gradients, float* first, float* second) {
  constexpr bool kFirst = kind != Optimizer::plain, kSecond = kind == Optimizer::adamw;
  const Ints chosen = from_bits(bits);
  const Floats old = load_as<T>(weights), old_first = kFirst ? load(first) : Floats{};
  const Floats old_second = kSecond ? load(second) : Floats{};
  Floats weight = old, m = old_first, v = old_second;
  step_weight<kind>(settings, weight, load_as<T>(gradients), m, v);
  if constexpr (T == Type::f32) {
    store(weights, chosen ? weight : old);
  } else if constexpr (T == Type::bf16) {
    store(weights, high_halves(chosen ? round_to_bf16(weight) : (Bits)old));
  } else {
    const Shorts mask = narrow((Bits)chosen >> 16);
    store(weights, (to_f16(weight) & mask) | (load<Shorts>(weights) & ~mask));
  }
  if constexpr (kFirst) store(first, chosen ? m : old_first);
  if constexpr (kSecond) store(second, chosen ? v : old_second);
}

template <Optimizer kind, Type T>
void step_chunk(const Span span, int64_t begin, int64_t end, const StepSettings settings) {
  constexpr int64_t size = size_of(T);
  const auto state = [](float* base, int64_t i) { return base ? base + i : nullptr; };
  int64_t i = begin;
  for (; i + 32 <= end; i += 32) {
    const uint32_t bits = span.bits[i / 32];
    FF_UNROLL
    for (int line = 2048; line < 2048 + 32 * size; line += 64)
      __builtin_prefetch(span.weights + i * size + line),
          __builtin_prefetch(span.values + i * size + line);
    if (!bits) continue;
    FF_UNROLL
    for (int lane = 0; lane < 32; lane += kLanes)
      step_vector<kind, T>(settings, bits >> lane, span.weights + (i + lane) * size,
                           span.values + (i + lane) * size, state(span.first, i + lane),
                           state(span.second, i + lane));
  }
  for (; i < end; i += kLanes) {  // the last word goes through copies that are a vector long
    const int64_t count = smaller<int64_t>(kLanes, end - i);
    char weights[kLanes * size] = {}, gradients[kLanes * size] = {};
    float first[kLanes] = {}, second[kLanes] = {};
    memcpy(weights, span.weights + i * size, count * size);
    memcpy(gradients, span.values + i * size, count * size);
    if (span.first) memcpy(first, span.first + i, count * 4);
    if (span.second) memcpy(second, span.second + i, count * 4);
    step_vector<kind, T>(settings, span.bits[i / 32] >> i % 32, weights, gradients, first, second);
    memcpy(span.weights + i * size, weights, count * size);
    if (span.first) memcpy(span.first + i, first, count * 4);
    if (span.second) memcpy(span.second + i, second, count * 4);
  }
}

void step(Spans spans, StepSettings settings) {
  each_chunk_in_parallel(spans, [&](const Span& span, int64_t begin, int64_t end, int64_t) {
    if (!span.values) return;
    with_type(span.type, [&](auto tag) {
      constexpr Type T = decltype(tag)::value;
      if constexpr (T != Type::f64) {
        if (settings.kind == Optimizer::plain)
          step_chunk<Optimizer::plain, T>(span, begin, end, settings);
        else if (settings.kind == Optimizer::adamw)
          step_chunk<Optimizer::adamw, T>(span, begin, end, settings);
        else
          step_chunk<Optimizer::momentum, T>(span, begin, end, settings);
      }
    });
  });
}

}  // namespace
}  // namespace ff
