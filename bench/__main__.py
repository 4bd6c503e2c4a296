"""Runs the benchmarks, from the root of the checkout. It needs about 25 GB of disk in build/."""

import argparse
import importlib
import runpy
import shutil
import sys

from bench.runs import FOLDER

ROUNDED = ("targets", "passes", "survival", "scale", "experts")
SCRIPTS = ("overhead", "stream", "kernels", "quantised", "plan", "edits", "expert_rules")

parser = argparse.ArgumentParser("python -m bench", description=__doc__)
parser.add_argument(
    "suites", nargs="*", help=f"any of {', '.join(ROUNDED + SCRIPTS)}; by default all but the first"
)
parser.add_argument("--rounds", type=int, default=3, help="how often each tool takes its turn")
parser.add_argument("--keep", action="store_true", help="keep the checkpoints for the next run")
arguments = parser.parse_args()

del sys.argv[1:]
sys.path.append("tests")
FOLDER.mkdir(parents=True, exist_ok=True)
right = True
try:
    for suite in arguments.suites or ROUNDED[1:] + SCRIPTS:
        print(f"\n## {suite}", flush=True)
        if suite in ROUNDED:
            right &= importlib.import_module(f"bench.{suite}").main(arguments.rounds)
        else:
            runpy.run_module(f"bench.{suite}", run_name="__main__")
finally:
    for path in () if arguments.keep else FOLDER.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix != ".png":
            path.unlink()
sys.exit(0 if right else "A run was killed, or gave other bits than the run in RAM")
