import json

import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.sources import indexing
from comeagain.sources.index import MARKER, DocumentIndex
from comeagain.sources.indexing import Indexer, Tally
from support.evidence import pdf


class Library:
    def __init__(self, folder):
        self.documents, self.index, self.warnings = folder / "documents", folder / "index", []
        self.documents.mkdir()

    def update(self, **files):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (self.documents / name.replace("_", ".")).write_bytes(data)
        return Indexer(self.index, self.warnings.append).update(self.documents)

    def find(self, query):
        return [(passage.source, passage.text) for passage in DocumentIndex(self.index).look_up(query)]


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path)


def test_each_format_is_found_with_its_place(library):
    library.update(
        a_txt="Otters float.",
        b_md="--- \ndraft: yes\n--- \n# Birds\n\n**Herons** [wade](https://example.org).",
        c_HTML="<style>p{}</style><p>Badgers\n dig &amp; sleep.</p><script>hide()</script>",
        d_pdf=pdf("Cover", "Moles tunnel."),
        e_jsonl='{"Text": "Foxes hunt.", "id": 7}\n\n{"animal": "Stoat", "legs": 4}\n',
    )
    assert [library.find(word) for word in ("otter", "heron", "badger", "mole", "fox", "stoat", "hide")] == [
        [("a.txt", "Otters float.")],
        [("b.md", "Birds\n\nHerons wade.")],
        [("c.HTML", "Badgers dig & sleep.")],
        [("d.pdf, page 2", "Moles tunnel.")],
        [("e.jsonl, line 1 (7)", "Foxes hunt.")],
        [("e.jsonl, line 3", '{"animal": "Stoat", "legs": 4}')],
        [],
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(library, encoding):
    library.update(a_txt="The café opens at nine.\r\nIt costs €5.".encode(encoding))
    assert library.find("cafe") == [("a.txt", "The café opens at nine.\nIt costs €5.")]


def test_a_json_array_is_read_by_item_whatever_its_name(library):
    library.update(
        a_json='[\n {"text": "Otters float."},\n "Herons wade."\n]', b_jsonl='[{"text": "Moles dig."}]'
    )
    assert [library.find(word) for word in ("heron", "mole")] == [
        [("a.json, item 2", "Herons wade.")],
        [("b.jsonl, item 1", "Moles dig.")],
    ]


def test_damaged_utf8_is_named_rather_than_read_as_another_encoding(library):
    library.update(a_txt="The café opens.\n".encode() + b"\xff")
    assert library.warnings == ["Skipped a.txt: it is not valid text from line 2 on."]


def test_unreadable_files_are_named_and_the_rest_are_indexed(library):
    tally = library.update(
        a_pdf=b"%PDF-1.4 torn", b_txt=bytes(range(256)), c_docx=b"", d_pdf=pdf(""), e_jsonl='"Voles."\n{torn'
    )
    assert tally == Tally(indexed=1, skipped=4, passages=1)
    named = [warning.partition(":")[0] for warning in library.warnings]
    assert named == ["Skipped a.pdf", "Skipped b.txt", "Skipped c.docx", "Skipped d.pdf", "e.jsonl"]


def test_a_second_run_takes_in_only_the_changes(library):
    library.update(a_txt="Otters float.", b_txt="Herons wade.", c_txt="Moles tunnel.")
    (library.documents / "c.txt").unlink()
    assert library.update(b_txt="Herons fly south.") == Tally(indexed=1, unchanged=1, removed=1, passages=2)
    assert library.find("heron mole") == [("b.txt", "Herons fly south.")]


def test_a_file_that_becomes_unreadable_keeps_its_passages(library):
    library.update(a_pdf=pdf("Moles tunnel."))
    assert library.update(a_pdf=b"torn") == Tally(skipped=1, passages=1)


def test_an_interrupted_run_keeps_its_commits_and_resumes(library, monkeypatch):
    def interrupt(warning):
        raise KeyboardInterrupt

    monkeypatch.setattr(indexing, "COMMIT_EVERY", 1)
    for name in ("a.txt", "b.docx", "c.txt"):
        (library.documents / name).write_text("Otters float.")
    with pytest.raises(KeyboardInterrupt):
        Indexer(library.index, interrupt).update(library.documents)
    assert library.find("otter") == [("a.txt", "Otters float.")]
    assert library.update() == Tally(indexed=1, unchanged=1, skipped=1, passages=2)


def test_two_runs_cannot_write_at_once(library):
    first = Indexer(library.index, print)
    with pytest.raises(ComeAgainError, match="another comeagain index"):
        library.update()
    assert first.update(library.documents) == Tally()


def test_a_query_is_never_syntax(library):
    library.update(a_txt="Otters float.")
    assert library.find('-otter AND (file:* "\ud800') == [("a.txt", "Otters float.")]
    assert library.find("the ?") == []


def test_a_folder_with_other_files_is_not_taken_over(library):
    library.index.mkdir()
    (library.index / "notes.txt").touch()
    with pytest.raises(ComeAgainError, match="holds other files"):
        library.update()
    with pytest.raises(ComeAgainError, match="is not an index"):
        library.find("otter")


def test_another_format_is_refused(library):
    library.update()
    (library.index / MARKER).write_text(json.dumps({"format": 2}))
    with pytest.raises(ComeAgainError, match="has format 2"):
        library.find("otter")
