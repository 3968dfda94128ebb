// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace ff {

std::vector<std::string> instruction_sets();  // those that this CPU runs, fastest first
std::string instruction_set();
void use_instruction_set(const std::string& name);
const Kernels& kernels();

}  // namespace ff
