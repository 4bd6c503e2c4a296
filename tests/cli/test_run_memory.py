"""`run` under real limits. tests/vm has what only cgroup v2 can show."""

import json
import re
import shlex
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.command import COMMAND, HOSTILE, is_plain_text, tensorweir
from support.limits import MIB, Cgroup, evict, run_capped

PYTHON = [sys.executable, "-IS"]


def hog(mib, seconds=0, kind="anonymous", label="hog"):
    return [*PYTHON, str(Path(__file__).with_name("hog.py")), kind, str(mib), str(seconds), label]


def shell(script, **commands):
    return ["sh", "-c", script.format(**{k: shlex.join(v) for k, v in commands.items()})]


def mib_in(pattern, text):
    found = re.search(pattern.replace("SIZE", r"([\d.]+) MiB"), text)
    assert found, text
    return float(found[1])


def run_limited(limit_mib, command, *options):
    """`run --limit`, in a cgroup of the test's that must be left without children."""
    with Cgroup(1024 * MIB) as outer:
        result = outer.run([COMMAND, "run", "--limit", f"{limit_mib}m", *options, "--", *command])
        assert not any(map(Path.is_dir, outer.path.iterdir()))
    return result


def run_beneath(limit_mib, command, *options):
    """Plain `run`, under a limit that something else set."""
    return run_capped(limit_mib * MIB, [COMMAND, "run", *options, "--", *command])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        assert not {"src", "href"} & dict(attributes).keys()
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_limit_is_real_and_seen_inside():
    assert json.loads(run_limited(200, [COMMAND, "limits", "--json"]).stdout)["limit"] == 200 * MIB


@pytest.mark.parametrize("run", [run_limited, run_beneath])
def test_peak_of_a_run_that_fits(run):
    result = run(400, hog(100, 0.3))
    assert (result.returncode, result.stdout) == (0, "holding\n")
    assert 100 <= mib_in("peak memory +SIZE", result.stderr) <= 125
    assert "warning" not in result.stderr
    assert "###" in result.stderr


@pytest.mark.parametrize("run", [run_limited, run_beneath])
def test_peak_leaves_out_cache_that_is_charged_elsewhere(run, tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(b"x" * (96 * MIB))
    script = """import mmap, sys, time
held = mmap.mmap(3, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
time.sleep(0.2)"""
    result = run(64, shell("{job} 3<{file}", job=[*PYTHON, "-c", script], file=[str(file)]))
    file.unlink()
    assert result.returncode == 0
    assert mib_in("or SIZE with page cache", result.stderr) < 32


@pytest.mark.parametrize("kind", ["anonymous", "shared"])
@pytest.mark.parametrize(
    ("run", "setter"), [(run_limited, "tensorweir run --limit"), (run_beneath, "memory.")]
)
def test_kill_is_foretold_and_explained(run, setter, kind):
    result = run(160, hog(400, kind=kind))
    warnings, explanation = result.stderr.split("out of memory: the kernel killed the command")
    assert result.returncode == 137
    assert "memory is running out" in warnings
    assert f"160 MiB, set by {setter}" in explanation
    assert mib_in(f"SIZE {kind}", explanation) > 100
    assert mib_in("peak memory +SIZE", explanation) <= 160
    assert mib_in("or SIZE with page cache", explanation) <= 160
    assert mib_in(r"held by +SIZE in process \d+: .*hog", explanation) > 100
    assert ("/dev/shm" in explanation) == (kind == "shared")
    assert ("tensorweir plan" in explanation) == (kind == "anonymous")


def test_tighter_parent_is_the_one_blamed():
    result = run_beneath(128, hog(400), "--limit", "300m")
    assert "--limit cannot raise" in result.stderr
    assert re.search(r"\n  limit +128 MiB, set by memory\.\w+ of the cgroup", result.stderr)


@pytest.mark.parametrize("run", [run_limited, run_beneath])
def test_kill_of_an_orphan_is_reported_though_the_command_succeeds(run):
    result = run(128, shell("({worker} &) | cat; sleep 0.2", worker=hog(400, label="worker")))
    assert result.returncode == 0
    assert re.search(r"\n  killed +process \d+: .* 400 0 worker\n", result.stderr)


@pytest.mark.parametrize("run", [run_limited, run_beneath])
def test_other_sigkill_is_not_blamed_on_memory(run):
    result = run(400, shell("kill -KILL $$"))
    assert result.returncode == 137
    assert "killed by SIGKILL" in result.stderr
    assert "out of memory" not in result.stderr


def test_neighbours_kill_is_not_taken_for_ours():
    with Cgroup(128 * MIB) as group:
        words = [COMMAND, "run", *shell("echo; read line; sleep 0.3; kill -KILL $$")]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        watcher = group.start(words, text=True, **pipes)
        watcher.stdout.readline()
        assert group.run(hog(400)).oom_kills == 1
        said = watcher.communicate("\n", timeout=20)[1]
    assert "but not one that was seen among the command's" in said
    assert "killed by SIGKILL" in said
    assert "out of memory" not in said


def test_neighbour_that_holds_memory_is_named():
    with Cgroup(200 * MIB) as group:
        neighbour = group.start(hog(64, 60), stdout=subprocess.PIPE)
        neighbour.stdout.readline()
        result = group.run([COMMAND, "run", *hog(400)])
        neighbour.stdout.close()
    assert f"in process {neighbour.pid}, outside the command" in result.stderr
    assert f"end process {neighbour.pid}" in result.stderr


@pytest.mark.parametrize("rereads", [False, True])
def test_thrashing_is_told_from_a_full_cache(tmp_path, rereads):
    file = tmp_path / "weights"
    file.write_bytes(b"x" * (128 * MIB))
    evict(file)
    again = "timeout 2.5 sh -c 'while :; do cat {file}; done'" if rereads else "cat {file}"
    result = run_limited(48, shell(again + " >/dev/null", file=[str(file)]))
    file.unlink()
    assert ("warning: thrashing" in result.stderr) == rereads
    assert ("\n  thrashing " in result.stderr) == rereads
    assert "running out" not in result.stderr


def test_command_line_stays_text(tmp_path):
    report = tmp_path / "run.html"
    command = [*PYTHON, "-c", "import os; os.system('sleep .2'); b'x' * 2**29", HOSTILE]
    result = run_limited(96, command, "--report", report)
    page = Page(report)
    for text in (result.stderr, page.text):
        assert '<script>alert("x")</script>\\x1b]0;title\\x07' in text
        assert is_plain_text(text)
        assert "out of memory" in text
    assert "script" not in page.tags
    assert page.tags.count("polygon") == 4
    assert list(tmp_path.iterdir()) == [report]


def test_page_outlives_the_watcher(tmp_path):
    report = tmp_path / "run.html"
    with Cgroup(400 * MIB) as group:
        words = [COMMAND, "run", "--report", report, *hog(100, 60)]
        watcher = group.start(words, stdout=subprocess.PIPE)
        watcher.stdout.readline()
        time.sleep(1.6)
        watcher.kill()
        watcher.communicate()
    text = Page(report).text
    assert "still running" in text
    assert "limit 400 MiB" in text
    assert mib_in("peak memorySIZE", text) >= 100


def test_unwritable_page_fails_before_the_command_runs(tmp_path):
    result = tensorweir("run", "--report", tmp_path / "missing/run.html", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "missing/run.html: No such file" in result.stderr
