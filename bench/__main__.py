"""python -m bench [SUITE ...] [--device cuda] [--avx2] [--jobs N]"""

import argparse
import importlib
import os

from bench.avx2 import hold_torch_to_avx2

OPERATORS = ("project_smooth", "masks", "confusion", "random_shapes")
SUITES = (*OPERATORS, "remove_trigger", "forgetting", "rivals", "overheads", "plots")

parser = argparse.ArgumentParser(
    prog="python -m bench", description="Results go to bench/results.csv."
)
parser.add_argument(
    "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all"
)
parser.add_argument("--device", default="cpu", help="for the operators' suites and for overheads")
parser.add_argument(
    "--jobs", type=int, default=0, help="compile the operators' cases first, in this many processes"
)
parser.add_argument(
    "--avx2", action="store_true", help="hold our kernels and torch's to AVX2, on a wider CPU"
)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()}")
if arguments.avx2:
    hold_torch_to_avx2()
    os.environ["FASTFORGET_ISA"] = "avx2"

import torch  # noqa: E402

from bench import cases  # noqa: E402

device = torch.device(arguments.device)
modules = {name: importlib.import_module(f"bench.{name}") for name in arguments.suites or SUITES}
recipes = {name: module.recipes(device) for name, module in modules.items() if name in OPERATORS}
if arguments.jobs:
    cases.compile_ahead([r for own in recipes.values() for r in own], device, arguments.jobs)
for name, module in modules.items():
    torch.manual_seed(0)
    if name in OPERATORS:
        cases.run(name, recipes[name], device)
    else:
        module.main(*[device] * (name == "overheads"))
