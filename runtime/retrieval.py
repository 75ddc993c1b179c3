"""Builds the search for evidence, in the document indexes and on the web, and writes those indexes."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.errors import ComeAgainError, MissingExtra, is_installed, require_extra
from ..engine.stages import Work
from ..engine.verify.search import CANDIDATES, Nearest, Search, Source
from ..sources.files import PARSERS
from .settings import Settings

if TYPE_CHECKING:
    from ..models.embedding import Embedder, Vectors
    from ..sources.index import DocumentIndex, Snapshot
    from ..sources.indexing import Indexer

JOBS = (Nearest,)
DEFAULT_EMBEDDINGS = "ibm-granite/granite-embedding-107m-multilingual"

_EMBEDDINGS = ("torch", "sentence_transformers")


def has_source(settings: Settings) -> bool:
    return bool(settings.indexes or settings.searxng_url or settings.brave_key)


def check_extras(settings: Settings) -> None:
    for folder in settings.indexes:
        _index(folder).current()


def describe(settings: Settings) -> list[str]:
    lines = []
    for folder in sorted(settings.indexes):
        model = _index(folder).current().marker.embeddings
        how = f"by words, and by meaning with {model}." if model else "by words alone."
        if model and not _can_embed(settings):
            how = f"by words alone. {MissingExtra('Searching it by meaning', 'evidence')}"
        lines.append(f"The index {folder} is searched {how}")
    engines = (("SearXNG", settings.searxng_url), ("Brave Search", settings.brave_key))
    return lines + [f"Users' questions are sent to {name}, for evidence." for name, is_on in engines if is_on]


def build(settings: Settings, work: Work) -> Search:
    meanings = work if _can_embed(settings) else None
    return Search(list(_web(settings)), cache(lambda folder: _index(Path(folder), meanings)))


def load_worker(settings: Settings) -> "VectorSearch":
    worker = VectorSearch(settings.device)
    if is_installed(*_EMBEDDINGS):
        for folder in settings.indexes:
            if worker.snapshot(str(folder.absolute())).marker.embeddings:
                worker.load(str(folder.absolute()))
    return worker


class VectorSearch:
    """Runs vector searches in the model process. It returns only keys and scores, never document text."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._indexes = cache(lambda folder: _index(Path(folder)))
        self._vectors: dict[str, tuple[Snapshot, Vectors]] = {}

    def __call__(self, job: Nearest) -> dict[str, float]:
        embedder, vectors = self.load(job.index)
        nearest = vectors.nearest(embedder.query(job.query.parts), CANDIDATES)
        return {f"{key}:{number}": cosine for key, number, cosine in nearest}

    def snapshot(self, folder: str) -> "Snapshot":
        return self._indexes(folder).current()

    def load(self, folder: str) -> "tuple[Embedder, Vectors]":
        snapshot = self.snapshot(folder)
        if not (model := snapshot.marker.embeddings):
            raise ComeAgainError(f"The index {folder} has no embeddings.")
        embedder = _embedder(model, self._device)
        if folder not in self._vectors or self._vectors[folder][0] is not snapshot:
            files = ((stamp.key, data) for stamp, data in snapshot.stamps() if stamp.embeddings == model)
            self._vectors[folder] = snapshot, embedder.vectors(files)
        return embedder, self._vectors[folder][1]


def choose_embeddings(
    folder: Path, wanted: str | None, device: str, warn: Callable[[str], None]
) -> str | None:
    """Returns the embedding model to index with, or None.

    Unless `wanted` is given, an existing index keeps its model, and a new one gets the default if that can
    run.
    """
    require_extra("The document index", "index", "tantivy", *PARSERS)
    from ..sources.index import MARKER, read_marker

    if wanted:
        # The proxy may be started in another folder.
        return None if wanted == "off" else str(Path(wanted).resolve()) if Path(wanted).is_dir() else wanted
    if (folder / MARKER).exists():
        return read_marker(folder).embeddings
    if not is_installed(*_EMBEDDINGS):
        return None
    try:
        _embedder(DEFAULT_EMBEDDINGS, device)
    except ComeAgainError as error:
        # Indexing by words needs no hub, and nobody asked for more.
        warn(f"Going on without embeddings. {error}")
        return None
    return DEFAULT_EMBEDDINGS


def open_indexer(folder: Path, model: str | None, device: str, warn: Callable[[str], None]) -> "Indexer":
    from ..sources.indexing import Embeddings, Indexer

    return Indexer(folder, warn, Embeddings(model, _embedder(model, device).documents) if model else None)


@cache
def _embedder(model: str, device: str) -> "Embedder":
    require_extra("An index with embeddings", "evidence", *_EMBEDDINGS)
    from ..models.embedding import Embedder

    return Embedder(model, device)


def _can_embed(settings: Settings) -> bool:
    return bool(settings.model_service) or is_installed(*_EMBEDDINGS)


def _index(folder: Path, work: Work | None = None) -> "DocumentIndex":
    require_extra("The document index", "index", "tantivy")
    from ..sources.index import DocumentIndex

    return DocumentIndex(folder, work)


def _web(settings: Settings) -> Iterator[Source]:
    if settings.searxng_url or settings.brave_key:
        from ..sources.web import BRAVE_URL, Brave, Searxng

        if settings.searxng_url:
            yield Searxng(str(settings.searxng_url))
        if settings.brave_key:
            yield Brave(settings.brave_key.get_secret_value().strip(), str(settings.brave_url or BRAVE_URL))
