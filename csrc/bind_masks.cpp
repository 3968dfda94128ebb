// Turns lists of tensors into spans for the mask and optimiser kernels, on the CPU or a GPU.
// A function returns None or false, having done nothing, if the tensors need copying first.
#include <algorithm>
#include <cmath>
#include <vector>

#include "bindings.h"

namespace ff {
namespace {

bool has_kernel(Type type) { return type == Type::f32 || type == Type::bf16 || type == Type::f16; }

// A negative index means the CPU.
Device read_device(int index) { return index < 0 ? Device{} : Device{dlpack::kCuda, index}; }

class SpanList {
 public:
  Span& add(int64_t count) {
    Span span{};
    span.count = count, span.first_chunk = chunks_, span.index = items_.size();
    words_ += words(count), chunks_ += (count + kChunk - 1) / kChunk, total_ += count;
    return items_.emplace_back(span);
  }

  // Gives each span its part of the mask.
  Spans finish(py::handle mask, Device device) {
    const Argument bits(mask, "the mask", device);
    bits.require(bits.count() == bytes(), "does not fit these tensors");
    auto* next = reinterpret_cast<uint32_t*>(bits.dense(bytes(), Type::u8));
    bits.require(reinterpret_cast<uintptr_t>(next) % 4 == 0, "must be aligned to 4 bytes");
    for (Span& span : items_) span.bits = next, next += words(span.count);
    return {items_.data(), static_cast<int64_t>(items_.size()), chunks_};
  }

  int64_t bytes() const { return 4 * words_; }
  int64_t total() const { return total_; }

 private:
  static int64_t words(int64_t count) { return (count + 31) / 32; }  // each tensor starts a new one

  std::vector<Span> items_;
  int64_t words_ = 0, chunks_ = 0, total_ = 0;
};

// Tied weights would be written by two threads at once.
bool weights_overlap(Spans spans) {
  std::vector<std::pair<char*, char*>> ranges;
  for (const Span* span = spans.items; span < spans.items + spans.count; ++span)
    if (span->weights)
      ranges.emplace_back(span->weights, span->weights + span->count * size_of(span->type));
  std::sort(ranges.begin(), ranges.end());
  const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(ranges.begin(), ranges.end(), overlap) != ranges.end();
}

[[maybe_unused]] void raise_if(const char* error) {
  if (error) throw std::runtime_error(std::string("CUDA error: ") + error);
}

MaskRule read_rule(std::string_view name) {
  if (name == "sigmoid") return MaskRule::sigmoid;
  if (name == "stochastic") return MaskRule::stochastic;
  if (name == "top") return MaskRule::top;
  throw py::value_error("rule must be 'sigmoid', 'stochastic' or 'top'");
}

// Returns the bits. `allocate(bytes)` gives memory from torch's allocator.
py::object make_mask(const py::list& grads, py::handle seed, std::string_view rule, float gamma,
                     float tau, double keep, int device_index, py::handle allocate) {
  const Device device = read_device(device_index);
  SpanList list;
  for (py::handle item : grads) {
    const Argument grad = Argument::optional(item, "a gradient", device);
    if (grad.present() && !(has_kernel(grad.type()) && grad.is_dense())) return py::none();
    Span& span = list.add(grad.present() ? grad.count() : 0);
    span.values = grad.dense(span.count), span.type = grad.type();
  }
  if (!(keep >= 0 && keep <= 1)) throw py::value_error("keep is out of range");
  const char* key = Argument::optional(seed, "seed", device).dense(1, Type::i64);
  const MaskSettings settings{read_rule(rule), gamma, tau, std::llrint(keep * list.total()),
                              reinterpret_cast<const uint64_t*>(key)};
  if (settings.rule == MaskRule::stochastic && !key) throw py::value_error("the rule needs a seed");
  py::object bits = allocate(list.bytes());
  const Spans spans = list.finish(bits, device);
  if (!spans.chunks) return bits;
  if (device.type == dlpack::kCpu) {
    const py::gil_scoped_release unlocked;
    kernels().make_mask(spans, settings);
  } else {
#ifdef FF_CUDA
    const int64_t size = cuda::scratch_bytes(spans.chunks);
    const py::object memory = settings.rule == MaskRule::top ? allocate(size) : py::none();
    char* scratch = Argument::optional(memory, "scratch", device).dense(size, Type::u8);
    raise_if(cuda::make_mask(spans, settings, scratch, device.index, current_stream(device)));
#else
    return py::none();
#endif
  }
  return bits;
}

// A weight is skipped if its gradient is None, or its shape in the mask is.
bool step(const py::list& weights, const py::list& grads, const py::list& firsts,
          const py::list& seconds, py::handle bits, const py::sequence& shapes, double lr,
          double weight_decay, double beta1, double beta2, double eps, int64_t number,
          int device_index) {
  const Device device = read_device(device_index);
  const Optimizer kind = seconds.size()  ? Optimizer::adamw
                         : firsts.size() ? Optimizer::momentum
                                         : Optimizer::plain;
  const size_t count = weights.size();
  if (grads.size() != count || shapes.size() != count ||
      (kind != Optimizer::plain && firsts.size() != count) ||
      (kind == Optimizer::adamw && seconds.size() != count))
    throw py::value_error("params, grads and mask must have equally many tensors");

  SpanList list;
  for (size_t i = 0; i < count; ++i) {
    const Argument weight(weights[i], "a parameter", device);
    const Argument grad = Argument::optional(grads[i], "a gradient", device);
    const py::object shape = shapes[i];
    Span& span = list.add(shape.is_none() ? 0 : weight.count());
    if (shape.is_none() || !grad.present()) continue;
    weight.require(weight.has_shape(shape) && grad.has_shape(shape),
                   "does not fit its gradient or the mask");
    if (!has_kernel(weight.type()) || grad.type() != weight.type() || !weight.is_dense() ||
        !grad.is_dense())
      return false;
    span.weights = weight.dense(span.count), span.values = grad.dense(span.count),
    span.type = grad.type();
    const auto state = [&](const py::list& all) {
      const Argument own(all[i], "optimiser state", device);
      return reinterpret_cast<float*>(own.dense(span.count, Type::f32));
    };
    if (kind != Optimizer::plain) span.first = state(firsts);
    if (kind == Optimizer::adamw) span.second = state(seconds);
  }
  const Spans spans = list.finish(bits, device);
  if (weights_overlap(spans)) return false;

  StepSettings settings{kind,
                        float(lr),
                        float(weight_decay),
                        float(beta1),
                        float(1 - beta1),
                        float(beta2),
                        float(1 - beta2),
                        1,
                        float(eps)};
  if (kind == Optimizer::adamw) {
    settings.lr = lr / (1 - std::pow(beta1, number)), settings.weight_decay = lr * weight_decay;
    settings.inverse_root_correction = 1 / std::sqrt(1 - std::pow(beta2, number));
  }
  if (device.type == dlpack::kCpu) {
    const py::gil_scoped_release unlocked;
    kernels().step(spans, settings);
    return true;
  }
#ifdef FF_CUDA
  raise_if(cuda::step(spans, settings, device.index, current_stream(device)));
  return true;
#else
  return false;
#endif
}

}  // namespace

void bind_masks(py::module_& module) {
#ifdef FF_CUDA
  module.attr("HAS_CUDA") = true;
  module.def("cuda_problem", cuda::problem);
#else
  module.attr("HAS_CUDA") = false;
#endif
  module.def("make_mask", make_mask);
  module.def("step", step);
}

}  // namespace ff
