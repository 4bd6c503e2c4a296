"""Runs every component of Helios and H3, and decodes with gpt-oss-120b, under a real 6 GiB limit.

The checkpoints are sparse files of the real sizes, which take no disk and read as zeros. So this
proves memory, and neither speed nor values. With zeros, every token picks the same experts.
"""

import json
import sys
from pathlib import Path

from support.limits import GIB, run_capped

from scenarios import checkpoints
from scenarios.models import GPT_OSS, H3, HELIOS

MODELS = {"Helios": HELIOS, "H3": H3, "gpt-oss-120b": GPT_OSS}
LIMIT = 6 * GIB


def main(work: Path) -> bool:
    """Prints a table, and returns whether every component finished."""
    print("Sparse files read as zeros: this proves memory, and neither speed nor values.\n")
    print("| Model | Component | Checkpoint | Read in a pass | Peak unreclaimable | Result |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    passed = True
    for model, components in MODELS.items():
        for name, component in components.items():
            folder = work / model / name
            size = checkpoints.write(component, folder, sparse=True)
            program = "decode" if components is GPT_OSS else "one_pass"
            command = [sys.executable, "-m", f"scenarios.programs.{program}", folder]
            result = run_capped(LIMIT, command, evict=[folder], timeout=3600)
            if result.returncode == 0 and not result.oom_kills:
                read, verdict = json.loads(result.stdout)["read"], "finished"
            else:
                read, verdict = 0, "killed" if result.oom_kills else "failed"
                passed = False
                print(result.stderr, file=sys.stderr)
            sizes = f"{size / 1e9:.1f} GB | {read / 1e9:.1f} GB"
            peak = f"{result.peak_unreclaimable / GIB:.2f} GiB"
            print(f"| {model} | `{name}` | {sizes} | {peak} | {verdict} |", flush=True)
    return passed
