"""python -m bench [SUITE ...] [--device cuda]"""

import argparse
import importlib

import torch

OPERATORS = ("project_smooth", "masks", "confusion", "random_shapes")
SUITES = (*OPERATORS, "remove_trigger", "forgetting", "rivals", "overheads", "plots")

parser = argparse.ArgumentParser(
    prog="python -m bench", description="Results go to bench/results.csv."
)
parser.add_argument(
    "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all"
)
parser.add_argument("--device", default="cpu", help="for the operators' suites and for overheads")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()}")
for suite in arguments.suites or SUITES:
    torch.manual_seed(0)
    # A default device intercepts every call, which would slow the CPU's small cases.
    on_device = arguments.device != "cpu" and suite in (*OPERATORS, "overheads")
    torch.set_default_device(arguments.device if on_device else None)
    importlib.import_module(f"bench.{suite}").main()
