import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastforget.ops.operator import HAS_TRITON

# What every GPU of the generation offers a block; the A100 and the H100 offer more.
SHARED_MEMORY = 99 * 1024


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile_without_spills(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    streaming = {
        "thin_edit",
        "sweeping_edit",
        "products",
        "thin_smooth",
        "tiled_smooth",
        "aggregate",
        "errors",
        "gradient",
    }
    names = [report["kernel"].removesuffix("_kernel") for report in reports]
    assert set(names) == streaming | {"spread", "loss"}
    assert [r for r in reports if r["spilled"] or r["shared"] > SHARED_MEMORY] == []
    assert {name for name, r in zip(names, reports, strict=True) if r["vector_loads"]} >= streaming
