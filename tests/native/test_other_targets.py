"""Holds the builds that this machine cannot load to its baseline, which the other tests check."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastforget.ops.native import native

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CPU = [CSRC / "cpu/kernels.cpp", CSRC / "cpu/runtime.cpp"]
DTYPES = {"0": torch.float32, "1": torch.bfloat16, "2": torch.float16, "5": torch.uint8}
TARGETS = {
    "baseline": ("g++", ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *CPU], []),
    "avx512": (
        "g++",
        ["-DFF_AVX512", "-DFF_PAIRS", "-Wno-psabi", f"-I{HERE}/stand_ins/avx512", *CPU],
        [],
    ),
    "neon": ("aarch64-linux-gnu-g++", ["-static", *CPU], ["qemu-aarch64"]),
    "cuda": (
        "g++",
        ["-DFF_CUDA", f"-I{HERE}/stand_ins/cuda", "-xc++", *CSRC.glob("cuda/*.cu")],
        [],
    ),
}


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")


def outputs(target, folder):
    compiler, flags, runner = TARGETS[target]
    need(compiler, *runner)
    version = subprocess.check_output([compiler, "-dumpversion"], text=True)
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or int(
        version.split(".")[0]
    ) < 12:
        pytest.skip("the stand-ins need GCC 12 on x86-64 Linux")
    common = [
        "-std=c++17",
        "-O1",
        f"-I{CSRC}",
        "-DFF_KERNELS=kernels_baseline",
        HERE / "driver.cpp",
    ]
    subprocess.run([compiler, *common, *flags, "-o", folder / target], check=True)
    lines = subprocess.check_output([*runner, folder / target], text=True, timeout=120).splitlines()
    return [
        (name, torch.frombuffer(bytearray.fromhex(x), dtype=DTYPES[kind]))
        for name, kind, x in map(str.split, lines)
    ]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {target: pool.submit(outputs, target, folder) for target in TARGETS}


@pytest.mark.parametrize("target", ["avx512", "neon", "cuda"])
def test_agrees_with_the_baseline(builds, target):
    baseline = builds["baseline"].result()
    expected = [entry for entry in baseline if target != "cuda" or entry[0] in ("mask", "step")]
    for (name, found), (_, wanted) in zip(builds[target].result(), expected, strict=True):
        exact = name == "mask"
        tolerance = 0 if exact else max(2e-5, 2 * torch.finfo(found.dtype).eps)
        torch.testing.assert_close(
            found, wanted, rtol=tolerance, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_the_cuda_kernels_are_linked_in_wherever_nvcc_is():
    if not shutil.which("nvcc") or os.environ.get("FASTFORGET_CUDA") == "0":
        pytest.skip("nvcc is not in use")
    assert native.HAS_CUDA
    report = subprocess.check_output(
        [
            "nvcc",
            "-std=c++17",
            "-DFF_CUDA",
            f"-I{CSRC}",
            "-arch=sm_90",
            "-Xptxas=-v",
            "-cubin",
            "-o",
            os.devnull,
            CSRC / "cuda/step.cu",
        ],
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert report.count(" 0 bytes spill stores") == report.count("spill stores") == 3
