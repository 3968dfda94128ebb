"""Runs a test once for each kernel that this machine can execute."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from fastforget.ops.native import native
from fastforget.ops.operator import HAS_TRITON, gpu_kernels
from tests.ops.bounds import checked_accesses

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
INTERPRETED = HAS_TRITON and DEVICES == ["cpu"]


@pytest.fixture(scope="module", autouse=True)
def within_bounds():
    with checked_accesses() if INTERPRETED else contextlib.nullcontext():
        yield


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return DEVICES[-1] if self.name == "triton" else "cpu"

    def run(self, operator, *arguments, out=None):
        out = operator.allocate(*arguments).fill_(torch.nan) if out is None else out
        if self.name != "triton" or self.device == "cuda":
            return operator.fill(out, *arguments).cpu()
        if out.numel():
            getattr(gpu_kernels(), operator.name)(out, *arguments)
        return out


def use(name):
    before = native.instruction_set()
    if name in native.instruction_sets():
        native.use_instruction_set(name)
    yield Backend(name)
    native.use_instruction_set(before)


@pytest.fixture(params=native.instruction_sets() + ["triton"] * HAS_TRITON)
def backend(request):
    yield from use(request.param)


@pytest.fixture(params=native.instruction_sets())
def instruction_set(request):
    yield from use(request.param)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=native.instruction_sets() + DEVICES[1:])
def list_device(request):
    """The device for an operator over lists of tensors, once for each of its kernels."""
    for _ in use(request.param):
        yield "cuda" if request.param == "cuda" else "cpu"
