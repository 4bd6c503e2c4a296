"""Boots a small virtual machine with cgroup v2, and runs shell scripts in it."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.command import COMMAND

MACHINE_MIB = 512

# `hog MIB` takes anonymous memory. `inside FOLDER COMMAND...` runs a command in a cgroup.
PRELUDE = """
export PATH=/bin:/usr/bin C=/sys/fs/cgroup
inside() { sh -c 'echo $$ > "$0/cgroup.procs" && exec "$@"' "$@"; }
"""
HOG = '#!/bin/sh\nexec /bin/dd if=/dev/zero of=/dev/null bs="$1M" count=1 status=none\n'

BARE_INIT = """#!/bin/sh
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
exec sh /cases
"""

SYSTEMD_UNIT = """[Unit]
DefaultDependencies=no
[Service]
Type=oneshot
ExecStart=/bin/sh /cases
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str  # both streams


def _needed(name, found):
    return found or pytest.skip(f"{name} is missing: use `make test-vm`")


def _copy(root, source, target=None):
    copy = root / str(target or source).lstrip("/")
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, copy)


def _add_program(root, program):
    _copy(root, program)
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    for library in re.findall(r"(/\S+) \(0x", libraries):
        _copy(root, library)


def _write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)
    (root / name).chmod(0o755)


def _add_systemd(root):
    for program in ("/lib/systemd/systemd", "/usr/bin/systemd-run"):
        _add_program(root, _needed(program, shutil.which(program)))
    if executor := shutil.which("/usr/lib/systemd/systemd-executor"):
        _add_program(root, executor)
    _write(root, "etc/systemd/system/cases.service", SYSTEMD_UNIT)
    _write(root, "etc/os-release", "ID=test\n")
    _write(root, "etc/machine-id", "1" * 32 + "\n")
    (root / "init").symlink_to("/lib/systemd/systemd")


def _build_image(root, cases, systemd, programs):
    busybox = _needed("busybox", shutil.which("busybox"))
    _copy(root, busybox, "bin/busybox")
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    for name in ("proc", "sys", "dev", "run", "tmp"):
        (root / name).mkdir()
    for program in map(Path, (COMMAND, *programs)):
        _add_program(root, program.resolve())
        (root / "bin" / program.name).symlink_to(program.resolve())
    _add_program(root, "/usr/bin/unshare")
    _write(root, "bin/hog", HOG)
    _write(root, "etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
    steps = [
        f'echo "@@ {name}"; (\n{script}\n); echo "@@ status $?"' for name, script in cases.items()
    ]
    _write(
        root,
        "cases",
        "\n".join([PRELUDE, "exec >/dev/ttyS1 2>&1", *steps, "exec >&- 2>&-; poweroff -f"]),
    )
    if systemd:
        _add_systemd(root)
    else:
        _write(root, "init", BARE_INIT)
    pack = f"find . | {busybox} cpio -o -H newc > ../image"
    subprocess.run(pack, shell=True, cwd=root, check=True, capture_output=True)


def _make_disk(folder, files):
    """qemu's words for an NVMe disk, whose driver Debian's cloud kernels have built in."""
    subprocess.run(["mkfs.ext4", "-q", "-b4096", "-d", files, folder / "disk", "256M"], check=True)
    return ["-drive", "file=disk,format=raw,if=none,id=d", "-device", "nvme,drive=d,serial=1"]


def run_cases(
    folder: Path,
    cases: dict[str, str],
    systemd: bool = False,
    kernel: str = "TENSORWEIR_VM_KERNEL",
    programs: Sequence[Path] = (),
    disk: Path | None = None,
) -> dict[str, Outcome]:
    """Runs the scripts in order, as root, in one boot.

    `kernel` is the variable that holds the kernel's path. The files in `disk` are on /dev/nvme0n1.
    """
    kernel = _needed("a kernel", os.environ.get(kernel))
    qemu = _needed("qemu", shutil.which("qemu-system-x86_64"))
    _build_image(folder / "root", cases, systemd, programs)
    machine = f"-m {MACHINE_MIB} -accel tcg -nodefaults -display none -no-reboot".split()
    machine += _make_disk(folder, disk) if disk else []
    ports = ["-serial", "file:console", "-serial", "file:output"]
    boot = "console=ttyS0 panic=-1 transparent_hugepage=never systemd.unit=cases.service"
    subprocess.run(
        [qemu, *machine, *ports, "-kernel", kernel, "-initrd", "image", "-append", boot],
        cwd=folder,
        check=True,
        timeout=300,
    )
    output = (folder / "output").read_text()
    found = re.findall(r"@@ (\w+)\n(.*?)@@ status (\d+)", output, re.DOTALL)
    assert len(found) == len(cases), (folder / "console").read_text()[-3000:] + output
    shutil.rmtree(folder / "root")
    (folder / "image").unlink()
    (folder / "disk").unlink(missing_ok=True)
    return {name: Outcome(int(status), text) for name, text, status in found}
