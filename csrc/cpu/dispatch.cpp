#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ff {
namespace {

struct Choice {
  const char* name;
  const Kernels* kernels;
};

std::vector<Choice> detect() {
  std::vector<Choice> choices;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    // Intel's bfloat16 product is slower than converting. Older compilers cannot ask about it.
    unsigned features, unused;
    if (__builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) &&
        features & 1 << 5)
      choices.push_back({"avx512bf16", &kernels_avx512bf16});
    choices.push_back({"avx512", &kernels_avx512});
  }
  if (avx2) choices.push_back({"avx2", &kernels_avx2});
#endif
#if defined(__aarch64__)
  choices.push_back({"neon", &kernels_neon});
#else
  choices.push_back({"baseline", &kernels_baseline});
#endif
  return choices;
}

const std::vector<Choice> choices = detect();
std::atomic<const Choice*> chosen{&choices.front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices) names.push_back(choice.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const Choice& choice : choices) {
    if (name == choice.name) return chosen.store(&choice);
    names += std::string(" ") + choice.name;
  }
  throw std::invalid_argument("this CPU cannot run '" + name + "'; it offers:" + names);
}

const Kernels& kernels() { return *chosen.load()->kernels; }

}  // namespace ff
