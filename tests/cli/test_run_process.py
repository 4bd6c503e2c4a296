"""`run` is transparent: to its status, signals, streams and terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.command import COMMAND, tensorweir

COUNT_SIGNALS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [int(sys.argv[1])])
print("ready", sys.stdin.isatty(), flush=True)
count = 0
while signal.sigtimedwait([int(sys.argv[1])], 0.3 if count else 20):
    count += 1
sys.exit(40 + count)
"""


def read_until(terminal, word):
    seen = b""
    while word not in seen:
        assert select.select([terminal], [], [], 20)[0], seen
        seen += os.read(terminal, 4096)
    return seen


def on_terminal(*words):
    """Starts a session of its own on a new terminal, with the signals of a fresh login.

    Tests that were started in the background, or under nohup, inherit some as ignored.
    """
    terminal, side = pty.openpty()
    session = ["env", "--default-signal", "setsid", "--ctty", *words]
    process = subprocess.Popen(session, stdin=side, stdout=side, stderr=side)
    os.close(side)
    return process, terminal


@pytest.mark.parametrize(
    ("script", "status"),
    [("true", 0), ("exit 3", 3), ("kill -TERM $$", 143), ("kill -KILL $$", 137)],
)
def test_exit_status(script, status):
    result = tensorweir("run", "--", "sh", "-c", script)
    assert result.returncode == status
    assert "peak memory" in result.stderr


@pytest.mark.parametrize(("name", "status"), [("no-such-program", 127), (__file__, 126)])
def test_command_that_cannot_start(name, status):
    result = tensorweir("run", name)
    assert result.returncode == status
    assert result.stderr.startswith(f"tensorweir: cannot run {name}")
    assert result.stderr.count("\n") == 1


def test_streams_and_options_belong_to_the_command():
    result = tensorweir("run", "sh", "-c", 'cat; echo "$@"', "-", "--help", "a b", input="in\n")
    assert result.stdout == "in\n--help a b\n"


@pytest.mark.parametrize(
    "words",
    [
        ["grep", "^Sig[BI]", "/proc/self/status"],
        ["ls", "/dev/fd/"],
        ["cat", "/proc/self/oom_score_adj"],
    ],
)
def test_command_inherits_what_it_would_alone(words):
    prefix = ["env", "--ignore-signal=CHLD,HUP", "--block-signal=USR1"]
    alone = subprocess.check_output([*prefix, *words])
    assert subprocess.check_output([*prefix, COMMAND, "run", *words], timeout=20) == alone


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "RTMIN"])
def test_signals_are_handed_on(name):
    number = getattr(signal, f"SIG{name}")
    words = [COMMAND, "run", sys.executable, "-c", COUNT_SIGNALS, str(int(number))]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(20) == 41


def test_ctrl_c_arrives_once():
    process, terminal = on_terminal(COMMAND, "run", sys.executable, "-c", COUNT_SIGNALS, "2")
    assert b"ready True" in read_until(terminal, b"\n")
    os.write(terminal, b"\x03")
    assert process.wait(20) == 41
    os.close(terminal)


def test_hang_up_reaches_the_command():
    process, terminal = on_terminal(COMMAND, "run", sys.executable, "-c", COUNT_SIGNALS, "1")
    read_until(terminal, b"\n")
    os.close(terminal)
    assert process.wait(20) == 41


def test_job_control_in_a_shell():
    shell, terminal = on_terminal("env", "HISTFILE=", "bash", "--norc", "-i")
    job = f"{COMMAND} run sh -c 'echo $((6*7)); exec cat'"
    for typed, answer in [
        (f"{job}\n", b"42\r\n"),
        ("\x1a", b"Stopped"),
        ("fg\n", b"cat'"),
        ("again\n", b"again\r\nagain\r\n"),
        ("\x03", b"ended by signal 2"),
    ]:
        os.write(terminal, typed.encode())
        read_until(terminal, answer)
    os.write(terminal, b"exit $?\n")
    assert shell.wait(20) == 130
    os.close(terminal)


def test_killing_the_watcher_kills_the_command():
    words = [COMMAND, "run", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=20)[0] == b""


def test_closed_stderr_changes_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.call([COMMAND, "run", "sh", "-c", "exit 5"], stderr=writer) == 5
    os.close(writer)


def test_background_process_is_named_and_left_alone():
    result = tensorweir("run", "sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!")
    pid = int(result.stdout)
    time.sleep(0.05)
    alive = "sleeping" in Path(f"/proc/{pid}/status").read_text()
    os.kill(pid, signal.SIGKILL)
    assert alive
    assert "left running 1 of" in result.stderr
