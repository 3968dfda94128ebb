"""Compiles the Triton kernels for real GPUs, without one, and prints what they use as JSON.

It intercepts the launchers, so the kernels get the arguments and tiles that users' calls get.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from fastforget.ops import gpu


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0


def resources(kernel, capability):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(kernel.asm["ptx"])
        target = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", source]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "kernel": kernel.name,
        "capability": capability,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]|cp\.async\.cg", kernel.asm["ptx"])),
    }


def launch_all():
    seed = torch.tensor([0])
    for dtype, d, rank, extras in [
        (torch.float32, 512, 4, False),
        (torch.bfloat16, 4096, 32, True),
        (torch.float16, 333, 64, True),
    ]:
        h, A = torch.empty(64, d, dtype=dtype), torch.empty(d, rank)
        vector = torch.empty(d) if extras else None
        gpu.edit(h, h, A, A, vector, vector, vector, seed, -1.0, 0.5, False, float(extras))
    for classes, rank, rule in [(10, 4, "logits"), (1024, 32, "probs"), (20_000, 64, "lse")]:
        logits = torch.empty(64, classes)
        operands = (torch.empty(64, rank), torch.empty(rank, classes), seed)
        gpu.smooth(logits, logits, *operands, -0.9, 0.5, False, 0.1, 64, rule)
    for dtype, classes in [(torch.float32, 10), (torch.bfloat16, 1024), (torch.float32, 20_000)]:
        logits, saved = torch.empty(64, classes, dtype=dtype), torch.empty(67)
        gpu.confusion_forward(saved, logits, torch.empty(64, dtype=torch.int64))
        gpu.confusion_backward(logits, logits, torch.empty(64, dtype=torch.int64), saved, saved[0])
    stacked = torch.empty(32, 64, 1024, dtype=torch.bfloat16)
    gpu.aggregate(stacked[0], stacked, "probs")


def main(capability):
    driver.set_active(AbsentGpu(capability))
    run, reports = JITFunction.run, []

    def compile_only(self, *arguments, warmup, **keywords):
        reports.append(resources(run(self, *arguments, warmup=True, **keywords), capability))

    JITFunction.run = compile_only
    launch_all()
    print(json.dumps(reports))


if __name__ == "__main__":
    main(int(sys.argv[1]))
