"""Builds fastforget._C with ninja. The metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
KERNELS = CSRC / "cpu/kernels.cpp"
FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-math-errno -ffp-contract=fast"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"-DFF_AVX512 {AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
INSTRUCTION_SETS = {
    "x86_64": {
        "baseline": "",
        "avx2": f"-DFF_AVX2 {AVX2}",
        "avx512": AVX512,
        "avx512bf16": f"-DFF_PAIRS {AVX512}",
    },
    "aarch64": {"neon": ""},
    "arm64": {"neon": ""},
}.get(platform.machine(), {"baseline": ""})


def include(*folders: str | Path) -> str:
    return shlex.join(f"-I{Path(folder).resolve()}" for folder in folders)


def find_nvcc() -> str | None:
    if os.environ.get("FASTFORGET_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=Path(home, "bin") if home else None)
    if nvcc is None:
        return None
    # An old toolkit, or one that rejects the host compiler, must not stop a CPU install.
    trial = [
        nvcc,
        "-std=c++17",
        *cuda_targets().split(),
        "-x",
        "cu",
        "-c",
        os.devnull,
        "-o",
        os.devnull,
    ]
    done = subprocess.run(trial, capture_output=True, text=True)
    if done.returncode:
        print(f"building without CUDA, since nvcc fails: {done.stderr}", file=sys.stderr)
    return None if done.returncode else nvcc


def cuda_targets() -> str:
    """Machine code for each listed architecture, and PTX of the first for every other GPU."""
    listed = os.environ.get("FASTFORGET_CUDA_ARCHS", "75 80 90").split()
    codes = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in listed]
    return " ".join([*codes, f"-gencode=arch=compute_{listed[0]},code=compute_{listed[0]}"])


def cuda_library_folders(nvcc: str) -> str:
    """nvcc may be a wrapper script, so ask it where its toolkit is."""
    plan = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True).stderr
    return " ".join(re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.MULTILINE))


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            describe_build(ninja.Writer(file), target)
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)


def describe_build(writer: ninja.Writer, target: Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    flags = f"{FLAGS} {include(CSRC)} {os.environ.get('CXXFLAGS', '')}"
    command = f"{compiler} {flags} $flags -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", command, depfile="$out.d", deps="gcc")
    python_symbols = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
    linking = f"{python_symbols} {os.environ.get('LDFLAGS', '')}"
    writer.rule("link", f"{compiler} -shared $in {linking} $libraries -o $out")

    def build(rule: str, source: Path, name: str, flags: str) -> str:
        writer.build(f"{name}.o", rule, str(source.resolve()), variables={"flags": flags})
        return f"{name}.o"

    objects = [
        build("compile", KERNELS, name, f"-O3 {flags} -DFF_KERNELS=kernels_{name}")
        for name, flags in INSTRUCTION_SETS.items()
    ]
    libraries, with_cuda = "", ""
    if nvcc := find_nvcc():
        command = f"{nvcc} -std=c++17 -O3 -Xcompiler -fPIC -DFF_CUDA {include(CSRC)} $flags"
        writer.rule(
            "nvcc", f"{command} -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc"
        )
        objects += [
            build("nvcc", cu, f"{cu.stem}.cu", cuda_targets()) for cu in CSRC.glob("cuda/*.cu")
        ]
        # The static runtime lets the extension load on a machine that has no driver.
        libraries, with_cuda = (
            f"{cuda_library_folders(nvcc)} -lcudart_static -ldl -lrt -lpthread",
            "-DFF_CUDA",
        )
    headers = include(pybind11.get_include(), sysconfig.get_path("include"))
    objects += [
        build("compile", source, source.stem, f"-O2 {headers} {with_cuda}")
        for source in sorted(CSRC.rglob("*.cpp"))
        if source != KERNELS
    ]
    writer.build(str(target), "link", objects, variables={"libraries": libraries})


setup(ext_modules=[Extension("fastforget._C", [])], cmdclass={"build_ext": BuildWithNinja})
