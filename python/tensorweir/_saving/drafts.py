"""Files that have no name until they are whole, and then replace others all together."""

import contextlib
import errno
import fcntl
import os
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorweir import _core
from tensorweir._errors import BudgetError

_FLUSH_BYTES = 32 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_HIDDEN = ".tensorweir-"
_ACL = "system.posix_acl_access"


def _hidden(path: Path) -> Path:
    """Loaders tell a shard's format by its suffix."""
    return path.with_name(f"{_HIDDEN}{uuid.uuid4().hex}{path.suffix[:16]}")


def _sweep(folder: Path) -> None:
    """Removes what killed saves have left, unless an index lists it. A live save holds a lock."""
    for left in folder.glob(f"{_HIDDEN}{'[0-9a-f]' * 32}*"):
        with contextlib.suppress(OSError), left.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            indexes = folder.glob("*.index*.json")
            if not any(os.fsencode(left.name) in index.read_bytes() for index in indexes):
                left.unlink()


def _copy_permissions(path: Path, fd: int) -> None:
    """As far as this user and this filesystem can."""
    old = path.stat()
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.fchown(fd, owner, group)
    with contextlib.suppress(OSError):
        os.removexattr(fd, _ACL)  # the folder's default
    with contextlib.suppress(OSError):
        os.setxattr(fd, _ACL, os.getxattr(path, _ACL))
    with contextlib.suppress(PermissionError):
        os.fchmod(fd, stat.S_IMODE(old.st_mode))


class Draft(contextlib.AbstractContextManager["Draft"]):
    """What is to become `path`, with room for `size` bytes. Leaving the block discards it, unless
    it was published. Where a filesystem has no nameless files, it has a hidden name."""

    def __init__(self, path: Path, size: int = 0, like: Path | None = None) -> None:
        """A file with a new name gets the permissions of `like`."""
        self._like = like
        self.path = path.absolute()
        self._size = size
        self._fd = -1
        self._names: list[Path] = []
        self._unflushed = 0

    def __enter__(self) -> "Draft":
        try:
            with self._explained():
                self._create()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
        for name in self._names:
            name.unlink(missing_ok=True)

    def _create(self) -> None:
        _sweep(self.path.parent)
        try:
            self._fd = os.open(self.path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            self._fd = os.open(self._new_name(), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        with contextlib.suppress(OSError):  # Lustre may have no locks
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        if model := self.path if self.path.exists() else self._like:
            _copy_permissions(model, self._fd)
        if self._size:
            os.posix_fallocate(self._fd, 0, self._size)

    def _new_name(self) -> Path:
        self._names.append(_hidden(self.path))
        return self._names[-1]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            size = f"its {_core.format_size(self._size)}" if self._size else "it"
            raise BudgetError(
                _core.escape(
                    f"{self.path}: the disk has no space for {size} ({error.strerror}), so the old "
                    "files are as they were. Free some space, or save to another disk"
                )
            ) from error

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        view = memoryview(data)
        rest = view.cast("B") if view.nbytes else view[:0]
        while rest.nbytes:
            with self._explained():
                written = os.write(self._fd, rest[:_FLUSH_BYTES])
            rest = rest[written:]
            self._unflushed += written
            if self._unflushed >= _FLUSH_BYTES:
                self.flush()
        return view.nbytes

    def flush(self) -> None:
        """Dirty pages cannot be taken back, and clean ones would push out kept weights."""
        with self._explained():
            os.fdatasync(self._fd)
        os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)
        self._unflushed = 0

    def name(self) -> Path:
        """A hidden name for the finished file."""
        self.flush()
        if not self._names:
            with self._explained():
                # Only with a folder's descriptor, which is ignored, does Python follow the link.
                os.link(f"/proc/self/fd/{self._fd}", self._new_name(), src_dir_fd=self._fd)
        return self._names[0]

    def second_name(self) -> Path | None:
        """One that outlasts the publication, or None on a filesystem without hard links."""
        first, second = self.name(), self._new_name()
        return second if _link(first, second) else None


def _link(path: Path, to: Path) -> bool:
    try:
        os.link(path, to, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def publish(drafts: Sequence[Draft]) -> None:
    """Puts the drafts in place, in order. An exception puts the old files back."""
    names = [draft.name() for draft in drafts]
    backups = [_hidden(draft.path) for draft in drafts]
    begun: list[tuple[Path, Path | None]] = []
    try:
        for draft, name, backup in zip(drafts, names, backups, strict=True):
            if not os.path.lexists(draft.path):
                begun.append((draft.path, None))
            elif len(drafts) > 1 and _link(draft.path, backup):
                begun.append((draft.path, backup))
            name.replace(draft.path)
    except BaseException:
        for path, old in reversed(begun):
            if old:
                old.replace(path)
            else:
                path.unlink(missing_ok=True)
        raise
    finally:
        for backup in backups:
            backup.unlink(missing_ok=True)
    for folder in {draft.path.parent for draft in drafts}:
        _sweep(folder)
