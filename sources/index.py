"""Searches the operator's documents in a Tantivy index, by combining BM25 with embeddings."""

import asyncio
import hashlib
import re
import shutil
import tempfile
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import tantivy
from msgspec import Struct, structs
from tantivy import Filter, Occur

from ..engine.errors import ComeAgainError
from ..engine.prompt import Passage
from ..engine.stages import Work
from ..engine.text import function_words
from ..engine.verify.search import CANDIDATES, RESULTS, Nearest, SearchQuery, SourceError

FORMAT = 2
"""Format 1 has the same fields, but no embeddings and no character bigrams."""
MARKER = "comeagain-index.json"
MEANING = 0.7
"""The weight of embedding similarity in a passage's rank. BM25 has the rest."""
MEANING_TIME = 0.8
"""The share of a search's time limit after which it gives up on embeddings and uses BM25 alone."""

_SINGLY = r"\p{Han}\p{Hiragana}\p{Katakana}"
# Stored indexes hold this analyzer's output, so changing it requires a new `FORMAT`.
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(rf"[{_SINGLY}]|[\w&&[^_{_SINGLY}]]+"))
    .filter(Filter.remove_long(64))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no space between words, nor Korean before a particle.
_PAIRS = re.compile("(?=([\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3\u3041-\u9fff\uac00-\ud7a3]{2}))")
_COMMON = frozenset(_ANALYZER.analyze(" ".join(function_words("en"))))


def terms(text: str) -> list[str]:
    """Return the index terms of a text: stemmed words, plus character bigrams for scripts without spaces."""
    text = unicodedata.normalize("NFKC", text)
    return _ANALYZER.analyze(text) + _PAIRS.findall(text)


class Marker(Struct):
    """The contents of `comeagain-index.json`, which marks a folder as an index."""

    format: int = FORMAT
    embeddings: str | None = None
    """The model that made the vectors."""


class Stamp(Struct):
    """A file's path, size and change time when it was indexed, used to skip unchanged files."""

    path: bytes
    size: int
    changed: int
    format: int = 1
    embeddings: str | None = None

    @property
    def key(self) -> str:
        return hashlib.blake2b(self.path, digest_size=16).hexdigest()


def schema() -> tantivy.Schema:
    """Build the schema: an entry for each passage, and one for each file that holds its `Stamp`.

    Keeping stamps in the index lets a file's stamp and passages change in one commit. A passage's `file`
    field holds both the file's key and `key:number`. The `stamp` field holds the stamp, then the passages'
    vectors.
    """
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("words", tokenizer_name="words", index_option="freq")
    builder.add_bytes_field("passage", stored=True)
    builder.add_text_field("file", tokenizer_name="raw", index_option="basic")
    builder.add_bytes_field("stamp", stored=True)
    builder.add_boolean_field("is_stamp", indexed=True)
    return builder.build()


def read_marker(folder: Path) -> Marker:
    try:
        marker = msgspec.json.decode((folder / MARKER).read_bytes(), type=Marker)
    except (FileNotFoundError, NotADirectoryError):
        raise ComeAgainError(
            f"{folder} is not an index. Make one: comeagain index DOCUMENTS --index FOLDER"
        ) from None
    except (OSError, ValueError) as error:
        raise cannot_open(folder, error) from None
    if not 1 <= marker.format <= FORMAT:
        raise ComeAgainError(
            f"The index {folder} has format {marker.format}, and this version reads up to format {FORMAT}. "
            "Upgrade, or index the documents into a new folder."
        )
    return marker


def cannot_open(folder: Path, error: Exception) -> ComeAgainError:
    remedy = "" if isinstance(error, PermissionError) else " If it is damaged, index into a new folder."
    return ComeAgainError(f"Cannot open the index {folder}: {error}.{remedy}")


class Snapshot:
    """A read-only view of one commit of an index. It stays valid even if the folder is replaced."""

    def __init__(self, folder: Path) -> None:
        self.marker = read_marker(folder)
        try:
            self.version = _version(folder)
            # Tantivy's reader writes a lock file, so give it a temporary folder of symlinks. It memory-maps
            # all the files on opening, so the folder can then be deleted.
            with tempfile.TemporaryDirectory(prefix="comeagain-index-", ignore_cleanup_errors=True) as links:
                shutil.copyfile(folder / "meta.json", Path(links, "meta.json"))
                for path in folder.absolute().iterdir():
                    if not path.name.startswith(".") and path.suffix != ".json":
                        Path(links, path.name).symlink_to(path)
                index = tantivy.Index.open(links)
                index.config_reader("manual")
                self._searcher, self._schema = index.searcher(), index.schema
        except (OSError, ValueError) as error:
            raise cannot_open(folder, error) from None

    @property
    def entries(self) -> int:
        """The number of entries in the index, counting both passages and stamps."""
        return self._searcher.num_docs

    def stamps(self) -> Iterator[tuple[Stamp, bytes]]:
        """Yield each file's stamp with the bytes of its passages' vectors."""
        for entry in self._having("is_stamp", True):
            stamp, *vectors = entry["stamp"]
            yield msgspec.json.decode(stamp, type=Stamp), b"".join(vectors)

    def passages(self, key: str) -> list[Passage]:
        """Return all passages of a file for its key, or one passage for `key:number`."""
        return [_passage(entry) for entry in self._having("file", key) if entry["passage"]]

    def by_words(self, query: SearchQuery) -> dict[Passage, float]:
        """Return the best passages by BM25, with their scores."""
        weights: Counter[str] = Counter()
        for text, weight in query.parts:
            own = set(terms(text)) - _COMMON
            # Scale down long secondary parts, or a long reply would outweigh the question.
            weights.update(dict.fromkeys(own, weight * min(1, 10 / max(len(own), 1)) if weight < 1 else 1))
        any_term = [
            (Occur.Should, tantivy.Query.boost_query(self._term("words", term, "freq"), weight))
            for term, weight in sorted(weights.items())
        ]
        hits = self._searcher.search(tantivy.Query.boolean_query(any_term), CANDIDATES, count=False).hits
        return {_passage(self._searcher.doc(place)): score for score, place in hits}

    def _term(self, field: str, value: object, option: str = "basic") -> tantivy.Query:
        return tantivy.Query.term_query(self._schema, field, value, option)

    def _having(self, field: str, value: object) -> Iterator[tantivy.Document]:
        most = self._searcher.doc_freq(field, value)
        hits = self._searcher.search(self._term(field, value), most, count=False).hits if most else []
        return (self._searcher.doc(place) for _, place in hits)


def _passage(entry: tantivy.Document) -> Passage:
    return structs.replace(msgspec.json.decode(entry["passage"][0], type=Passage), origin="index")


def _version(folder: Path) -> tuple[bytes, bytes]:
    return (folder / "meta.json").read_bytes(), (folder / MARKER).read_bytes()


class DocumentIndex:
    """The index as a source of evidence. It opens on first use, and sees new commits without a restart."""

    name = "The document index"

    def __init__(self, folder: Path, work: Work | None = None) -> None:
        """`work` runs the embedding model. Without it, searches use BM25 alone."""
        self._folder, self._work = folder, work
        self._snapshot: Snapshot | None = None
        self._opening = threading.Lock()

    def current(self) -> Snapshot:
        """Return a snapshot of the latest commit, reopening the index if it has changed."""
        with self._opening:
            try:
                if self._snapshot is None or self._snapshot.version != _version(self._folder):
                    self._snapshot = Snapshot(self._folder)
            except (OSError, ComeAgainError):
                # Keep the old snapshot while the folder is being replaced or its files are merged.
                if self._snapshot is None:
                    raise
            return self._snapshot

    async def search(self, query: SearchQuery, seconds: float) -> list[Passage]:
        ends = asyncio.get_running_loop().time() + MEANING_TIME * seconds
        try:
            snapshot = await asyncio.to_thread(self.current)
            words = await asyncio.to_thread(snapshot.by_words, query)
        except (ComeAgainError, ValueError) as error:
            raise SourceError("could not be read") from error
        if not (self._work and snapshot.marker.embeddings):
            return _fused(words, {})
        try:
            async with asyncio.timeout_at(ends):
                nearest = await self._work(Nearest(str(self._folder.absolute()), query))
        except (ComeAgainError, TimeoutError) as error:
            raise SourceError("could be searched only by its words", _fused(words, {})) from error

        def read() -> dict[Passage, float]:
            return {each: cosine for key, cosine in nearest.items() for each in snapshot.passages(key)}

        return _fused(words, await asyncio.to_thread(read))

    async def aclose(self) -> None:
        """Tantivy holds nothing that needs closing."""


def _fused(words: Mapping[Passage, float], meanings: Mapping[Passage, float]) -> list[Passage]:
    """Rank passages by a weighted sum of BM25 and cosine, each min-max scaled. BM25's minimum is 0."""
    ranks: dict[Passage, float] = {}
    for scores, least, weight in (
        (words, 0, 1 - MEANING),
        (meanings, min(meanings.values(), default=0), MEANING),
    ):
        span = max(scores.values(), default=0) - least or 1
        for passage, score in scores.items():
            ranks[passage] = ranks.get(passage, 0) + weight * (score - least) / span
    return sorted(ranks, key=lambda passage: -ranks[passage])[:RESULTS]
