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
        (torch.float32, 2048, 8, False),
        (torch.bfloat16, 512, 2, True),
        (torch.float32, 768, 16, False),
        (torch.bfloat16, 4096, 32, True),
        (torch.float16, 333, 64, False),
    ]:
        h, A = (
            torch.empty(8192 if rank < 32 else 64, d, dtype=dtype),
            torch.empty(d, rank, dtype=dtype),
        )
        vector = torch.empty(d) if extras else None
        noise = float(extras and rank > 8)
        gpu.edit(h, h, A, A, vector, vector, vector, seed, -1.0, 0.5, False, noise)
    for dtype, rows, classes, rank, rule in [
        (torch.float32, 64, 10, 4, "logits"),
        (torch.float32, 30_000, 10, 4, "probs"),
        (torch.float16, 10_000, 1000, 4, "probs"),
        (torch.bfloat16, 10_000, 1024, 32, "probs"),
        (torch.float32, 64, 20_000, 64, "lse"),
    ]:
        h, weight, U = (
            torch.empty(s, dtype=dtype) for s in [(rows, 512), (classes, 512), (512, rank)]
        )
        products = gpu.products(h, weight, None, U, None)
        arguments = (*products, seed, -0.9, 0.5, False, 0.1, 64, rule)
        gpu.smooth_backward(torch.empty(rows + rank, classes), *[products[0]] * 2, *arguments, True)
        gpu.smooth(products[0], *arguments)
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
