"""Decoding a mixture of experts under real limits, beside transformers and llama.cpp.

llama.cpp runs the same bf16 weights as GGUF. Its `llama-completion` must be on the PATH.
conda-forge's build for x86-64 uses no AVX, so read its times beside its row with ample memory.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.runs import AMPLE, FOLDER
from tests.support.limits import MIB, Result, run_capped

LIMITS = {"granite": (2048, 1280, 900), "qwen": (900, 512)}  # MiB
TARGETS = {("granite", 2048): 220, ("qwen", 900): 45}  # MiB a token
PROMPT = "Why is the sky blue? Explain it."
TOKENS = 32
OURS = "tensorweir"
_PATIENCE = 180  # seconds


@dataclass(frozen=True)
class Answer:
    seconds: float  # a token, after the prompt
    read: float  # likewise
    prompt_read: int
    digest: str = ""
    hit_rate: float | None = None


def _capped(limit: int, argv: list[str], cold: Path) -> Result | str:
    try:
        result = run_capped(limit, argv, evict=[cold], timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return f"over {_PATIENCE} s"
    if result.returncode and not result.oom_kills:
        print(result.stderr[-2000:], file=sys.stderr)
    return "killed" if result.oom_kills else "failed" if result.returncode else result


def _python(tool: str, folder: Path, limit: int) -> Answer | str:
    argv = [sys.executable, "-m", "bench.experts_worker", tool, str(folder), "grouped_mm"]
    result = _capped(limit, [*argv, str(TOKENS), PROMPT], folder)
    return (
        result if isinstance(result, str) else Answer(**json.loads(result.stdout.splitlines()[-1]))
    )


def _llama_cpp(folder: Path, limit: int) -> Answer | str:
    """It reports its own time. Its bytes are a whole run's, less those of the prompt alone."""
    if not shutil.which("llama-completion"):
        return "not on the PATH"
    file, is_trained = folder.with_suffix(".gguf"), (folder / "tokenizer.json").exists()
    argv = [
        "llama-completion",
        "-m",
        str(file),
        "-p",
        PROMPT,
        "-c",
        "256",
        "-s",
        "0",
        "-fit",
        "off",
    ]
    argv += [
        "-no-cnv",
        "--no-warmup",
        "--ignore-eos",
        "--perf",
        "--temp",
        "0" if is_trained else "1",
    ]
    argv += ["-t", os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))]
    results = []
    for tokens in (1, TOKENS + 1):
        results.append(result := _capped(limit, [*argv, "-n", str(tokens)], file))
        if isinstance(result, str):
            return result
    prompt, whole = (each for each in results if isinstance(each, Result))
    milliseconds = re.findall(r"  eval time =.*\(\s*([\d.]+) ms per token", whole.stderr)[-1]
    read = max(whole.bytes_read - prompt.bytes_read, 0) / TOKENS
    return Answer(float(milliseconds) / 1000, read, prompt.bytes_read)


def _row(label: str, tool: str, runs: list[Answer | str], ours: list[Answer | str]) -> str:
    def seconds(each: list[Answer | str]) -> float:
        return statistics.median([run.seconds for run in each if isinstance(run, Answer)] or [0])

    done = [run for run in runs if isinstance(run, Answer)]
    if len(done) < len(runs):
        return f"| {label} | {tool} | {next(run for run in runs if isinstance(run, str))} | | | | |"
    ratio = f"{seconds(runs) / seconds(ours):.2f}" if seconds(ours) else ""
    read = statistics.median(run.read for run in done) / MIB
    hits = "" if done[0].hit_rate is None else f"{done[0].hit_rate:.0%}"
    figures = f"{1 / seconds(runs):.1f} | {ratio} | {read:.0f} | {done[0].prompt_read / MIB:.0f}"
    return f"| {label} | {tool} | {figures} | {hits} |"


def _measure(name: str, rounds: int) -> bool:
    folder = FOLDER / name
    if not (folder / "written").exists():
        command = [sys.executable, "-m", "bench.experts_files", name, str(folder)]
        subprocess.run(command, check=True, capture_output=True)
    print(f"\n### {name}\n")
    print("| limit, MiB | tool | tokens/s | time ratio | MiB a token | MiB to start | hit rate |")
    print("| ---: | --- | ---: | ---: | ---: | ---: | ---: |")
    in_ram = _python("transformers", folder, AMPLE)
    print(_row("ample", "transformers", [in_ram], []))
    print(_row("ample", "llama.cpp", [_llama_cpp(folder, AMPLE)], []), flush=True)
    right = isinstance(in_ram, Answer)
    for limit in LIMITS[name]:
        runs: dict[str, list[Answer | str]] = {OURS: [], "transformers": [], "llama.cpp": []}
        for _ in range(rounds):
            runs[OURS].append(_python(OURS, folder, limit * MIB))
            runs["transformers"].append(_python("transformers", folder, limit * MIB))
            runs["llama.cpp"].append(_llama_cpp(folder, limit * MIB))
        for tool, each in runs.items():
            print(_row(str(limit), tool, each, runs[OURS]), flush=True)
        for run in runs[OURS]:
            right &= isinstance(run, Answer) and run.digest == getattr(in_ram, "digest", None)
            if isinstance(run, Answer) and run.read > TARGETS.get((name, limit), run.read) * MIB:
                print(
                    f"The target of {TARGETS[name, limit]} MiB a token was missed", file=sys.stderr
                )
    return right


def main(rounds: int) -> bool:
    """True if every run of ours finished with the bits of the run in RAM."""
    results = [_measure(name, rounds) for name in LIMITS]
    return all(results)
