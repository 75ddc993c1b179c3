import asyncio
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.verify.search import SearchQuery
from comeagain.sources import indexing
from comeagain.sources.index import MARKER, DocumentIndex
from comeagain.sources.indexing import Indexer, Tally
from support.documents import pdf, xlsx

RELEASED = Path(__file__).parent.parent / "released/files"


class Library:
    def __init__(self, folder):
        self.documents, self.folder, self.warnings = folder / "documents", folder / "index", []
        self.documents.mkdir()
        self.index = DocumentIndex(self.folder)

    def update(self, **files):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (self.documents / name.replace("_", ".")).write_bytes(data)
        return Indexer(self.folder, self.warnings.append).update(self.documents)

    def find(self, *query):
        return [(each.source, each.text) for each in asyncio.run(self.index.search(SearchQuery(*query), 60))]

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path)


def test_a_passage_is_found_with_its_place_and_its_headings(library):
    library.update(
        a_md="# Birds\n\nHerons wade.",
        b_pdf=pdf("Cover", "Moles tunnel."),
        c_xlsx=xlsx(Zoo=[["Animal", "Food"], ["Stoat", "voles"]]),
    )
    assert [library.find(word) for word in ("heron", "mole", "stoat", "otter")] == [
        [("a.md", "Birds\nHerons wade.")],
        [("b.pdf, page 2", "Moles tunnel.")],
        [("c.xlsx, Zoo, row 2", "Zoo\nAnimal: Stoat; Food: voles")],
        [],
    ]


def test_a_follow_up_keeps_its_subject_and_a_new_subject_comes_first(library):
    library.update(a_txt="Otters eat fish.", b_txt="Herons eat frogs.", c_txt="Moles tunnel.")
    assert library.find("What do they eat?", ("Tell me about herons.",))[0][0] == "b.txt"
    assert library.find("What do they eat?", ("Which one floats?",), "Otters do.")[0][0] == "a.txt"
    assert library.find("Do moles swim?", ("Tell me about herons.",), "Herons wade.")[0][0] == "c.txt"


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("年度计划可以全额退款。", "可以退款吗？"),
        ("แผนรายปีขอคืนเงินได้", "คืนเงินได้ไหม"),
        ("환불은 가능합니다", "환불이 되나요"),
    ],
)
def test_words_are_found_in_scripts_without_spaces(library, text, question):
    library.update(a_txt=text, b_txt="Otters float.")
    assert library.find(question) == [("a.txt", text)]


def test_a_query_is_never_syntax(library):
    library.update(a_txt="Otters float.")
    assert library.find('-otter AND (file:* "') == [("a.txt", "Otters float.")]
    assert library.find("the ?") == []


def test_unreadable_files_are_named_and_the_rest_are_indexed(library):
    tally = library.update(a_pdf=b"%PDF-1.4 torn", b_doc=b"old", c_jsonl='"Voles."\n{torn')
    assert tally == Tally(indexed=1, skipped=2, passages=1)
    assert [each.partition(":")[0] for each in library.warnings] == [
        "Skipped a.pdf",
        "Skipped b.doc",
        "c.jsonl",
    ]
    assert library.warnings[1].endswith("save it as .docx.")


def test_a_second_run_takes_in_only_the_changes_and_a_reader_sees_them(library):
    library.update(a_txt="Otters float.", b_txt="Herons wade.", c_txt="Moles tunnel.")
    assert len(library.find("heron mole")) == 2
    (library.documents / "c.txt").unlink()
    assert library.update(b_txt="Herons fly south.") == Tally(indexed=1, unchanged=1, removed=1, passages=2)
    assert library.find("heron mole") == [("b.txt", "Herons fly south.")]


def test_a_file_that_becomes_unreadable_keeps_its_passages(library):
    library.update(a_pdf=pdf("Moles tunnel."))
    assert library.update(a_pdf=b"torn") == Tally(skipped=1, passages=1)


def test_an_interrupted_run_keeps_its_commits_and_resumes(library, monkeypatch):
    def interrupt(warning):
        raise KeyboardInterrupt

    monkeypatch.setattr(indexing, "COMMIT_SECONDS", 0)
    for name in ("a.txt", "b.docx", "c.txt"):
        (library.documents / name).write_text("Otters float.")
    with pytest.raises(KeyboardInterrupt):
        Indexer(library.folder, interrupt).update(library.documents)
    assert library.find("otter") == [("a.txt", "Otters float.")]
    assert library.update() == Tally(indexed=1, unchanged=1, skipped=1, passages=2)


def test_two_runs_cannot_write_at_once(library):
    first = Indexer(library.folder, print)
    with pytest.raises(ComeAgainError, match="another comeagain index"):
        library.update()
    assert first.update(library.documents) == Tally()


def test_a_reader_writes_nothing_so_a_read_only_mount_serves(library):
    """Root may write whatever the mode, so the folder is compared too."""
    library.update(a_txt="Otters float.")
    for lock in library.folder.glob("*.lock"):
        lock.unlink()
    before = library.files()
    library.folder.chmod(0o555)
    assert library.find("otter") == [("a.txt", "Otters float.")]
    assert library.files() == before


def test_the_last_commit_serves_while_the_folder_is_replaced(library):
    library.update(a_txt="Otters float.")
    library.find("otter")
    shutil.rmtree(library.folder)
    assert library.find("otter") == [("a.txt", "Otters float.")]
    library.update(a_txt="Otters dive.")
    assert library.find("otter") == [("a.txt", "Otters dive.")]


def test_a_moved_folder_leaves_no_stale_passages_and_a_missing_one_is_reported(library, tmp_path):
    library.update(a_txt="Otters float.", b_txt="Otters sleep.", c_txt="Otters swim.")
    library.documents = library.documents.rename(tmp_path / "moved")
    (library.documents / "c.txt").unlink()
    library.update(b_txt="Otters never sleep.")
    assert sorted(library.find("otter")) == [("a.txt", "Otters float."), ("b.txt", "Otters never sleep.")]
    assert library.warnings == []
    library.documents.rename(tmp_path / "unmounted")
    (tmp_path / "other").mkdir()
    library.documents = tmp_path / "other"
    library.update(a_txt="Otters hold hands.")
    assert len(library.find("otter")) == 3
    assert "still quotes 2 files" in library.warnings[0]


def test_a_folder_with_other_files_is_not_taken_over(library):
    library.folder.mkdir()
    (library.folder / "notes.txt").touch()
    with pytest.raises(ComeAgainError, match="holds other files"):
        library.update()
    with pytest.raises(ComeAgainError, match="is not an index"):
        library.index.current()


def test_a_later_format_is_refused(library):
    library.update()
    (library.folder / MARKER).write_text(json.dumps({"format": 3}))
    with pytest.raises(ComeAgainError, match="has format 3"):
        library.index.current()


def test_a_released_index_is_read_and_takes_more_files(library):
    shutil.copytree(RELEASED / "index", library.folder)
    found = library.find("Are annual plans refunded?")
    assert {source for source, _ in found} == {"refunds.md", "plans.txt"}
    assert library.update(a_txt="Otters float.").indexed == 1
    assert set(library.find("Are annual plans refunded?")) == set(found)
    assert library.find("otter") == [("a.txt", "Otters float.")]


def test_a_value_under_two_header_rows_is_named_by_both(library):
    sheet = [["Plan", "Price", None, "Seats"], [None, "Monthly", "Yearly", None], ["Pro", 24, 240, 5]]
    quarters = "Region,2025,,2026,\n,Q1,Q2,Q1,Q2\nNorth,1,2,3,4\n"
    library.update(a_xlsx=xlsx(Plans=[*sheet, ["Team", 90, 900, 20]]), b_csv=f"```csv\n{quarters}```\n")
    [(_, plan)], [(_, region)] = library.find("pro"), library.find("north")
    assert "Price Yearly: 240" in plan and "Seats: 5" in plan
    assert "Region: North" in region and "2026 Q2: 4" in region and "```" not in region


def test_a_merged_cell_holds_for_each_of_its_rows(library):
    book = openpyxl.Workbook()
    for row in (["Plan", "Price"], [None, "Region", "Monthly"], ["Pro", "Europe", 24], [None, "Asia", 19]):
        book.active.append(row)
    for cells in ("A1:A2", "B1:C1", "A3:A4"):
        book.active.merge_cells(cells)
    book.save(library.documents / "plans.xlsx")
    library.update()
    [(_, text)] = library.find("asia")
    assert "Plan: Pro" in text and "Monthly: 19" in text
