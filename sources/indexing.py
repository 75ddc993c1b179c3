"""Brings an index up to date with a folder. A file's passages are committed whole or not at all."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import tantivy

from ..engine.errors import ComeAgainError
from ..engine.verify.report import Passage
from .documents import READERS, Section, Unreadable, read_passages
from .index import MARKER, open_index

COMMIT_EVERY = 5000
"""Passages. An interrupted run loses no more work than this, and the file that it was reading."""


class _Stamp(msgspec.Struct):
    path: bytes
    size: int
    changed: int


@dataclass
class Tally:
    indexed: int = 0
    unchanged: int = 0
    removed: int = 0
    skipped: int = 0
    passages: int = 0
    """In the whole index."""


class Indexer:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._index, self._warn = open_index(folder, create=True), warn
        try:
            self._writer = self._index.writer(num_threads=1)
        except ValueError as error:
            cause = "another comeagain index is at work on it" if "LockBusy" in str(error) else error
            raise ComeAgainError(f"Cannot write to {folder}: {cause}.") from None
        self._tally, self._pending = Tally(), 0

    def update(self, documents: Path) -> Tally:
        """Call once. Files that were indexed from other folders stay."""
        root, known = documents.resolve(), self._stamps()
        try:
            for path in self._files(root):
                self._refresh(path, _printable(path, root), known.pop(path, None))
            self._forget([path for path in known if path.is_relative_to(root) and _is_gone(path)])
            self._writer.commit()
            self._writer.wait_merging_threads()
        except ValueError as error:
            raise ComeAgainError(f"Cannot write the index: {error}. Its last commit is intact.") from None
        self._tally.passages = self._count_passages()
        return self._tally

    def _count_passages(self) -> int:
        files = len(self._stamps())
        return self._index.searcher().num_docs - files

    def _stamps(self) -> dict[Path, _Stamp]:
        self._index.reload()
        searcher = self._index.searcher()
        query = tantivy.Query.term_query(self._index.schema, "is_stamp", True)
        hits = searcher.search(query, searcher.num_docs + 1).hits
        stamps = (msgspec.json.decode(searcher.doc(place)["stamp"][0], type=_Stamp) for _, place in hits)
        return {Path(os.fsdecode(stamp.path)): stamp for stamp in stamps}

    def _files(self, root: Path) -> Iterator[Path]:
        if root.is_file():
            yield root
            return
        for folder, inner, names in os.walk(root, onerror=lambda e: self._skip(e.filename, e.strerror)):
            inner[:] = [] if MARKER in names else sorted(name for name in inner if not name.startswith("."))
            if MARKER not in names:
                yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))

    def _refresh(self, path: Path, name: str, known: _Stamp | None) -> None:
        try:
            stamp = _stamp(path)
            if stamp == known:
                self._tally.unchanged += 1
            else:
                self._replace(stamp, name, read_passages(path, lambda note: self._warn(f"{name}: {note}.")))
        except Unreadable as error:
            self._skip(name, f"{error}. Its earlier text stays in the index" if known else str(error))

    def _replace(self, stamp: _Stamp, name: str, sections: list[Section]) -> None:
        key = _key(stamp.path)
        self._writer.delete_documents_by_term("file", key)
        for text, place, title in sections:
            passage = Passage(f"{title}\n{text}".strip(), f"{name}, {place}" if place else name)
            self._add(
                file=key, words=f"{Path(name).stem} {passage.text}", passage=msgspec.json.encode(passage)
            )
        self._add(file=key, is_stamp=True, stamp=msgspec.json.encode(stamp))
        self._tally.indexed += 1
        if self._pending >= COMMIT_EVERY:
            self._writer.commit()
            self._pending = 0

    def _add(self, **fields: object) -> None:
        self._writer.add_document(tantivy.Document(**fields))
        self._pending += 1

    def _forget(self, paths: list[Path]) -> None:
        for path in paths:
            self._writer.delete_documents_by_term("file", _key(os.fsencode(path)))
        self._tally.removed = len(paths)

    def _skip(self, name: str, cause: str | None) -> None:
        self._tally.skipped += 1
        self._warn(f"Skipped {name}: {cause}.")


def _stamp(path: Path) -> _Stamp:
    if path.suffix.lower() not in READERS:
        raise Unreadable("it is not text, Markdown, HTML, PDF or JSON")
    if not os.path.isfile(path):
        raise Unreadable("it is not a regular file that can be reached")
    status = path.stat()
    # Unlike the modification time, the change time moves even when a copy keeps the old date.
    return _Stamp(os.fsencode(path), status.st_size, max(status.st_mtime_ns, status.st_ctime_ns))


def _is_gone(path: Path) -> bool:
    """A file in a folder that cannot be read just now is not gone."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _key(path: bytes) -> str:
    return hashlib.blake2b(path, digest_size=16).hexdigest()


def _printable(path: Path, root: Path) -> str:
    name = path.name if path == root else path.relative_to(root).as_posix()
    return os.fsencode(name).decode(errors="replace")
