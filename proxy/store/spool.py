"""Files that hold a worker's unwritten records, so that another worker can store them if it is killed."""

import errno
import fcntl
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ...engine.record import Record, decode
from .failures import Failures

_LENGTH = struct.Struct("<I")
"""Each encoded record follows its length."""
_SUFFIX = ".spool"


class Spool:
    """One worker's append-only log of encoded records.

    An append is one system call with no wait for the disk, so it survives the process but not the machine.
    Two files take turns: one takes new records while the other's are written to the database. The worker
    holds a lock on both, which the kernel releases when it dies.

    A failure is reported and never raised, since the records are in memory too. Calls must not overlap, but
    for `orphans`.
    """

    def __init__(self, folder: Path | None, failures: Failures) -> None:
        """Without a `folder`, nothing is kept."""
        self._folder = folder
        self._failures = failures
        self._files: list[FileIO] = []
        """The file that takes new records, and then the other. Empty unless the spool is open."""

    @property
    def is_open(self) -> bool:
        return bool(self._files)

    def open(self) -> None:
        if self._folder:
            with self._reporting():
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._files = [_new_file(self._folder), _new_file(self._folder)]

    def close(self, keep: bool) -> None:
        """Closes the files. With `keep`, they are left for the next worker."""
        files, self._files = self._files, []
        for file in files:
            with self._reporting(), file:
                if not keep:
                    os.unlink(file.name)

    def append(self, body: bytes) -> None:
        if self._files:
            try:
                _write_whole(self._files[0], _LENGTH.pack(len(body)) + body)
            except OSError as error:
                self._report(error)

    def seal(self, unsettled: Iterable[bytes]) -> None:
        """Sets the records so far aside for `drop_sealed`, but for the `unsettled` ones.

        It does nothing while an earlier set is still sealed.
        """
        if self._files and not self._files[1].tell():
            self._files.reverse()
            with self._reporting():
                _write_whole(self._files[0], b"".join(_LENGTH.pack(len(body)) + body for body in unsettled))

    def drop_sealed(self) -> None:
        if self._files:
            with self._reporting():
                self._files[1].truncate(0)
                self._files[1].seek(0)

    def orphans(self) -> Iterator[Iterator[Record]]:
        """Yields the records of each file whose worker is gone, and deletes it when asked for the next."""
        if not (self._folder and self._files):
            return
        with self._reporting():
            for path in self._folder.glob(f"*{_SUFFIX}"):
                # The file is skipped if it is locked, or if another worker has just finished with it.
                with suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield _records_in(file)
                    path.unlink()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._report(error)

    def _report(self, error: OSError) -> None:
        risk = "If this worker is killed, its last verdicts will be lost."
        self._failures.report("spool", f"Cannot use the folder {self._folder}: {error.strerror}. {risk}")


def _new_file(folder: Path) -> FileIO:
    """Creates a locked file. It gets its suffix last, so that no other worker takes it for an orphan."""
    descriptor, name = tempfile.mkstemp(dir=folder)
    file = FileIO(descriptor, "w")
    fcntl.flock(file, fcntl.LOCK_EX)
    file.name = name + _SUFFIX
    os.rename(name, file.name)
    return file


def _write_whole(file: FileIO, data: bytes) -> None:
    """Writes all of `data` or none. A full disk may take a part, which would misframe every later record."""
    written = file.write(data) or 0
    if written < len(data):
        file.truncate(file.seek(-written, os.SEEK_CUR))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _records_in(file: BinaryIO) -> Iterator[Record]:
    """Yields a file's records. The last may have been cut short by the kill, before its id was given out."""
    while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
        with suppress(ValueError):
            yield decode(file.read(*_LENGTH.unpack(header)))
