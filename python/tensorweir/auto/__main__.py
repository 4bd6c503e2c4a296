"""Starts the program in a fresh interpreter, whose environment carries over to its children.

The program may set CUDA_VISIBLE_DEVICES or HF_HOME before its imports, so it cannot run in this
process, which has imported torch.
"""

import os
import re
import shutil
import signal
import sys

from tensorweir import _core
from tensorweir._errors import Error
from tensorweir._options import Options
from tensorweir.auto import _reach_children

USAGE = """\
usage: python -m tensorweir.auto SCRIPT [ARGS...]
       python -m tensorweir.auto -m MODULE [ARGS...]
       python -m tensorweir.auto COMMAND [ARGS...]    such as torchrun or ./job.sh

Runs an unchanged diffusers or transformers program, and the Python processes that it starts.
from_pretrained streams, and .to(device), device_map and the offload calls become one plan.

These variables adjust the plan: TENSORWEIR_HOST_BUDGET, TENSORWEIR_DEVICE_BUDGET,
TENSORWEIR_HOST_MODE, TENSORWEIR_RESIDENT and TENSORWEIR_SPILL_DIR."""


def _interpreter(script: str) -> list[str] | None:
    """What runs a file that is not Python's, or None. Batch scripts are often not executable."""
    if not os.path.isfile(script) or script.endswith((".py", ".pyc", ".pyz", ".zip")):
        return None
    try:
        with open(script, "rb") as file:
            line = file.readline(256)
    except OSError as error:
        raise Error(f"{script}: {error.strerror}. Check its permissions") from None
    if line.startswith(b"\x7fELF"):
        return []
    if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).strip().split(maxsplit=1)):
        return None if re.search(r"(^|[/ ])python[\d.]*( |$)", " ".join(words)) else words
    shell = "bash" if shutil.which("bash") else "sh"
    return [shell] if script.endswith((".sh", ".bash", ".sbatch", ".slurm")) else None


def _command(arguments: list[str]) -> list[str]:
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise Error("Python's -E, -I and -S would keep it out of the program. Leave them out")
    if not arguments or arguments == ["-m"]:
        raise Error("name a script, or a module after -m")
    first = arguments[0]
    if first.startswith("-") and not first.startswith("-m"):
        raise Error(f"unknown option {first}. Python's own options go before -m tensorweir.auto")
    if (interpreter := _interpreter(first)) is not None:
        return [
            *interpreter,
            os.path.join(".", first) if "/" not in first else first,
            *arguments[1:],
        ]
    if first.startswith("-m") or os.path.exists(first):
        flags = sys.orig_argv[1 : -len(arguments) - 1]
        if sys.orig_argv[-len(arguments) - 1] == "tensorweir.auto":  # not -mtensorweir.auto
            last = flags.pop()  # -m, or such as -um
            flags += [last[:-1]] if last != "-m" else []
        return [sys.executable, *flags, *arguments]
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    if program := shutil.which(first, path=os.pathsep.join(folders)):
        return [program, *arguments[1:]]
    raise Error(f"{first}: no such script or command. Check the path")


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    try:
        command = _command(arguments)
        Options.take({"device": "cpu"})  # a wrong variable is better found before the program runs
    except Error as error:
        print(f"tensorweir.auto: {_core.escape(str(error))}\n\n{USAGE}", file=sys.stderr)
        return 2
    _reach_children()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        line = _core.escape(f"cannot run {command[0]}: {error.strerror}")
        print(f"tensorweir.auto: {line}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
