"""Real memory limits for tests and benchmarks, measured without the product.

A limit is a new cgroup beneath this process's own, so it only tightens what already applies.

    result = run_capped(512 * MIB, [sys.executable, "job.py"], evict=[checkpoint])

    with Cgroup(512 * MIB) as group:
        neighbour = group.start(["./neighbour"])
        result = group.run([sys.executable, "job.py"])

Where no cgroup can be made, a running test is skipped, and other callers get NoCgroupError.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
GIB = 1 << 30

StrPath = str | os.PathLike[str]

_SAMPLE_SECONDS = 0.01
_BLOCK_BYTES = 512


class NoCgroupError(RuntimeError):
    """This process cannot make a memory cgroup."""


@dataclass(frozen=True)
class Result:
    """Sizes are bytes. Kills and peaks are the whole cgroup's; I/O is the command's own."""

    returncode: int  # as a shell gives it: 137 for SIGKILL
    stdout: str
    stderr: str
    oom_kills: int
    peak: int  # page cache included
    peak_unreclaimable: int  # anonymous and shared memory, sampled every 10 ms
    bytes_read: int  # from storage, not from the page cache
    bytes_written: int
    seconds: float


def evict(path: StrPath) -> None:
    """Drops a file, or a folder's files, from the page cache. Mapped pages stay.

    Cache that was filled outside a limit is not charged to it, and flatters a run.
    """
    top = Path(path)
    for file in filter(Path.is_file, top.rglob("*")) if top.is_dir() else [top]:
        with file.open("rb") as handle:
            os.fdatasync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


_evict = evict  # run_capped has a parameter of that name


def own_cgroup() -> tuple[int, Path]:
    """The version and the folder of this process's memory cgroup."""
    paths = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    version, own = (1, paths["memory"]) if "memory" in paths else (2, paths.get(""))
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        *_, kind, _, options = fields = line.split(" ")
        has_memory = kind == "cgroup" and "memory" in options.split(",")
        ours = has_memory if version == 1 else kind == "cgroup2"
        if ours and own and own.is_relative_to(fields[3]):
            return version, Path(fields[4]) / own.relative_to(fields[3])
    raise NoCgroupError("no memory cgroup is mounted")


def _remove(folder: Path) -> None:
    """Ends the processes in a cgroup that we made, and removes it with its children."""
    deadline = time.monotonic() + 30
    while True:
        groups = [Path(name) for name, _, _ in os.walk(folder, topdown=False)]
        try:
            for group in groups:
                for pid in (group / "cgroup.procs").read_text().split():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
            for group in groups:
                group.rmdir()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_SAMPLE_SECONDS)


class Cgroup:
    """A memory limit without swap. Leaving the block kills what still runs in it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit = limit_bytes
        self._started: list[subprocess.Popen[Any]] = []
        self._peak_unreclaimable = 0

    def __enter__(self) -> Cgroup:
        try:
            self._create()
        except (NoCgroupError, OSError) as error:
            reason = f"cannot make a memory cgroup: {error}"
            if "PYTEST_CURRENT_TEST" in os.environ:
                import pytest

                pytest.skip(reason)
            raise NoCgroupError(reason) from error
        return self

    def __exit__(self, *_: object) -> None:
        _remove(self.path)
        for process in self._started:
            process.wait()

    def _create(self) -> None:
        self.version, parent = own_cgroup()
        self.path = parent / f"test-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self.path.mkdir()
        try:
            self.tighten(self.limit)
        except BaseException:
            self.path.rmdir()
            raise

    def tighten(self, limit_bytes: int) -> None:
        self.limit = limit_bytes
        if self.version == 1:
            limit_file = "memory.limit_in_bytes"
            no_swap = {"memory.memsw.limit_in_bytes": self.limit, "memory.swappiness": 0}
        else:
            limit_file, no_swap = "memory.max", {"memory.swap.max": 0}
        if not (self.path / limit_file).exists():
            parent = self.path.parent
            raise NoCgroupError(f"{parent} does not give its children the memory controller")
        for name, value in {limit_file: self.limit, **no_swap}.items():
            if (self.path / name).exists():
                (self.path / name).write_text(str(value))

    def counters(self, name: str = "memory.stat") -> dict[str, int]:
        lines = (self.path / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    def oom_kills(self) -> int:
        name = "memory.oom_control" if self.version == 1 else "memory.events"
        return self.counters(name)["oom_kill"]

    def peak(self) -> int:
        name = "memory.max_usage_in_bytes" if self.version == 1 else "memory.peak"
        return int((self.path / name).read_text())

    def unreclaimable(self) -> int:
        """Anonymous and shared memory now."""
        stat = self.counters()
        keys = ("total_rss", "total_shmem") if self.version == 1 else ("anon", "shmem")
        return sum(stat[key] for key in keys)

    def start(self, argv: Sequence[StrPath], **options: Any) -> subprocess.Popen[Any]:
        """Starts a process in the cgroup. `options` go to Popen."""
        # A shell joins the cgroup, since preexec_fn is unsafe in a process with threads.
        # Python's bytecode would count among the bytes written.
        script = 'echo $$ > "$0" && export PYTHONDONTWRITEBYTECODE=1 && exec "$@"'
        join = ["/bin/sh", "-c", script, self.path / "cgroup.procs"]
        self._started.append(subprocess.Popen([*join, *argv], **options))
        return self._started[-1]

    def run(
        self, argv: Sequence[StrPath], env: Mapping[str, str] | None = None, timeout: float = 300
    ) -> Result:
        """Runs a command to its end. `env` replaces the environment, as in subprocess."""
        # Output goes to memory, where it does not count as bytes written.
        with (
            open(os.memfd_create("stdout"), errors="replace") as stdout,
            open(os.memfd_create("stderr"), errors="replace") as stderr,
        ):
            start = time.monotonic()
            process = self.start(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
            timed_out = False
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                self._peak_unreclaimable = max(self._peak_unreclaimable, self.unreclaimable())
                if time.monotonic() - start > timeout:
                    timed_out = True
                    os.kill(process.pid, signal.SIGKILL)
                time.sleep(_SAMPLE_SECONDS)
            seconds = time.monotonic() - start
            _, status, usage = ended
            process.returncode = code = os.waitstatus_to_exitcode(status)
            stdout.seek(0)
            stderr.seek(0)
            if timed_out:
                raise subprocess.TimeoutExpired(argv, timeout, stdout.read(), stderr.read())
            return Result(
                returncode=code if code >= 0 else 128 - code,
                stdout=stdout.read(),
                stderr=stderr.read(),
                oom_kills=self.oom_kills(),
                peak=self.peak(),
                peak_unreclaimable=self._peak_unreclaimable,
                bytes_read=usage.ru_inblock * _BLOCK_BYTES,
                bytes_written=usage.ru_oublock * _BLOCK_BYTES,
                seconds=seconds,
            )


_NEIGHBOUR = """
import mmap, sys
for line in sys.stdin:
    held = None
    if int(line):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        held = mmap.mmap(-1, int(line), flags)
    print(flush=True)
"""


class Neighbour:
    """A process in the group that takes memory as fast as the kernel gives it."""

    def __init__(self, group: Cgroup) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = group.start([sys.executable, "-c", _NEIGHBOUR], **pipes)

    def hold(self, size: int) -> None:
        print(size, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "\n", "the neighbour was killed"


def run_capped(
    limit_bytes: int,
    argv: Sequence[StrPath],
    evict: Iterable[StrPath] = (),
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Result:
    """Runs a command under a limit of its own, with the paths in `evict` out of the page cache."""
    with Cgroup(limit_bytes) as group:
        for path in evict:
            _evict(path)
        return group.run(argv, env, timeout)
