"""Whatever the command writes, a failure at any step leaves what the user had.

strace stops it at each system call that concerns the folder, by an error or by SIGKILL.
"""

import os
import re
import shutil
import struct
import subprocess
from collections import Counter

import pytest
from support.command import COMMAND, blocks, tensorweir, write_shard

OTHER = 65534
FAULTS = {"error": "error=EIO", "kill": "signal=KILL"}
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def acl(rights):
    """The owner has `rights` and one more user may read. The mode alone would let the group in."""
    entries = [(1, rights, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def guard(path):
    if os.geteuid() == 0:
        os.chown(path, OTHER, OTHER)
    path.chmod(0o2700 if path.is_dir() else 0o600)
    for name in (ACCESS, DEFAULT) if path.is_dir() else (ACCESS,):
        os.setxattr(path, name, acl(7 if path.is_dir() else 6))


def access_to(path):
    info = path.stat()
    acls = {name: os.getxattr(path, name) for name in {ACCESS, DEFAULT} & {*os.listxattr(path)}}
    return info.st_mode, info.st_gid, acls


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def stopped_at_each_step(words, folder, fault, reset):
    """Resets and runs the command once for each step. Yields its result."""
    reset()
    trace = subprocess.run(["strace", "-y", "-s0", COMMAND, *words], capture_output=True, text=True)
    assert trace.returncode == 0, trace.stderr
    counts, steps = Counter(), []
    for call, arguments in re.findall(r"^(\w+)\((.*)", trace.stderr, re.MULTILINE):
        counts[call] += 1
        if str(folder) in arguments:
            steps.append((call, counts[call]))
    assert any(call.startswith("rename") for call, _ in steps), trace.stderr
    for call, number in steps:
        reset()
        stop = [f"--trace={call}", f"--inject={call}:{FAULTS[fault]}:when={number}"]
        command = ["strace", "-o", os.devnull, *stop, COMMAND, *words]
        print("stopping at", call, number)
        yield subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def source(tmp_path):
    write_shard(tmp_path / "source/model.safetensors", blocks(2, shape=(4, 4)), sparse=False)
    (tmp_path / "source/config.json").write_text("{}")
    return tmp_path / "source"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_report_is_the_earlier_one_or_a_whole_new_one(folder, fault):
    report = folder / "run.html"
    report.touch()
    guard(report)
    before, outcomes = (access_to(report), report.stat().st_uid), set()
    words = ["run", "--report", report, "true"]
    for result in stopped_at_each_step(words, folder, fault, lambda: report.write_text("earlier")):
        text = report.read_text()
        assert text == "earlier" or (text.startswith("<!doctype") and text.endswith("</html>\n"))
        assert text != "earlier" or result.returncode or "cannot write" in result.stderr
        assert (access_to(report), report.stat().st_uid) == before
        outcomes.add(text == "earlier")
        if names(folder) != ["run.html"]:
            assert tensorweir("run", "--report", folder / "next.html", "true").returncode == 0
            (folder / "next.html").unlink()
            assert names(folder) == ["run.html"]
    assert outcomes == {False, True}


@pytest.mark.parametrize(("name", "status"), [("no-such-program", 127), (__file__, 126)])
def test_a_command_that_cannot_start_writes_no_report(folder, name, status):
    (folder / "old.html").write_text("earlier")
    for report in ("old.html", "new.html"):
        assert tensorweir("run", "--report", folder / report, name).returncode == status
    assert contents(folder) == {"old.html": b"earlier"}


def test_a_report_is_written_through_a_link(folder):
    (folder / "latest.html").symlink_to("run.html")
    for _ in ("to nothing", "to the first report"):
        assert tensorweir("run", "--report", folder / "latest.html", "true").returncode == 0
        assert (folder / "latest.html").is_symlink()
        assert "exit status 0" in (folder / "run.html").read_text()


def test_a_live_watchers_draft_is_left_alone(folder):
    draft = folder / f".other.html.tensorweir-draft-{os.getpid()}"
    draft.touch()
    assert tensorweir("run", "--report", folder / "run.html", "true").returncode == 0
    assert draft.exists()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_conversion_is_whole_or_leaves_the_empty_folder(source, folder, fault):
    result_folder = folder / "result"

    def reset():
        shutil.rmtree(result_folder, ignore_errors=True)
        result_folder.mkdir()
        guard(result_folder)

    assert tensorweir("convert", source, result_folder).returncode == 0
    whole = contents(result_folder)
    reset()
    access, owner, outcomes = access_to(result_folder), result_folder.stat().st_uid, set()
    for result in stopped_at_each_step(["convert", source, result_folder], folder, fault, reset):
        found = contents(result_folder)
        assert found == whole or (result.returncode and not found)
        assert access_to(result_folder) == access
        assert result_folder.stat().st_uid == owner or (result.returncode and found)
        outcomes.add(found == whole)
        for partial in folder.glob(".*"):
            assert fault == "kill"
            assert access_to(partial) == access or not names(partial)
            # What holds data goes with any later conversion, an empty folder with the same one.
            again = folder / "next" if names(partial) else result_folder
            assert tensorweir("convert", source, again).returncode == 0
            shutil.rmtree(folder / "next", ignore_errors=True)
        assert names(folder) == ["result"]
    assert outcomes == {False, True}


def test_what_had_no_acl_does_not_get_its_parents(source, folder):
    (folder / "result").mkdir(0o750)
    (folder / "run.html").touch(0o640)
    os.setxattr(folder, DEFAULT, acl(7))
    before = {path: access_to(path) for path in folder.iterdir()}
    assert tensorweir("convert", source, folder / "result").returncode == 0
    assert tensorweir("run", "--report", folder / "run.html", "true").returncode == 0
    assert {path: access_to(path) for path in folder.iterdir()} == before
