import contextlib
import datetime
import io
import zipfile

import docx
import openpyxl
import pptx
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.sources import documents
from comeagain.sources.documents import read_passages
from comeagain.sources.files import Unreadable
from support.documents import pdf, saved, xlsx

PRICES = [["Plan", "Price", "Seats"], ["Starter", "$19", "2"], ["Pro", "$49", "10"]]
ROWS = ["Plan: Starter; Price: $19; Seats: 2", "Plan: Pro; Price: $49; Seats: 10"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")

    def read(name, data, warn=lambda note: None):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_passages(folder / name, warn)

    return read


def lines(sections):
    return [line for section in sections for line in section.text.split("\n") if line]


def fill(table, rows):
    for row, cells in zip(table.rows, rows, strict=True):
        for cell, text in zip(row.cells, cells, strict=True):
            cell.text = text


def word(rows=PRICES):
    document = docx.Document()
    document.add_heading("Prices")
    fill(document.add_table(len(rows), len(rows[0])), rows)
    return saved(document)


def slides():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Prices"
    fill(slide.shapes.add_table(3, 3, 0, 0, 900, 900).table, PRICES)
    return saved(deck)


def html_table(rows):
    return "<table>" + "".join("<tr><td>" + "<td>".join(cells) for cells in rows) + "</table>"


TABLES = {
    "a.docx": word,
    "a.pptx": slides,
    "a.xlsx": lambda: xlsx(Prices=PRICES),
    "a.csv": lambda: "Prices;;\r\n\r\n" + "\r\n".join(map(";".join, PRICES)),
    "a.tsv": lambda: "Prices\n" + "\n".join(map("\t".join, PRICES)),
    "a.html": lambda: f"<h1>Prices</h1>{html_table(PRICES)}",
    "a.md": lambda: "# Prices\n\nPlan|Price|Seats\n-|-|-\nStarter|$19|2\nPro|$49|10",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_row_keeps_its_headers_and_its_heading(read, name):
    sections = read(name, TABLES[name]())
    assert lines(sections) == ROWS
    assert {section.title for section in sections} == {"Prices"}


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([["Plan", "Price"], ["Pro", "$49"]], "Plan: Pro; Price: $49"),
        ([["Plan", "Refundable"], ["Pro", "no"]], "Pro: no (Plan: Refundable)"),
        ([["Founded", "1999"], ["City", "Leeds"]], "City: Leeds"),
    ],
)
def test_two_columns_may_have_a_header_or_be_names_and_values(read, rows, last):
    assert lines(read("a.docx", word(rows)))[-1] == last


def test_a_merged_cell_speaks_for_each_place_that_it_covers(read):
    page = """<table><tr><th rowspan=2>Plan<th colspan=2>Price<tr><th>monthly<th>yearly
        <tr><td rowspan=2>Pro<td>$49<td>$490<tr><td colspan=2>free for charities</table>"""
    assert lines(read("a.html", page)) == [
        "Plan: Pro; Price monthly: $49; Price yearly: $490",
        "Plan: Pro; Price monthly: free for charities; Price yearly: free for charities",
    ]


def test_a_long_table_is_cut_between_its_rows(read):
    sections = read("a.html", html_table([PRICES[0], *[[f"P{n}", f"${n}", "2"] for n in range(200)]]))
    assert len(sections) > 3
    assert lines(sections) == [f"Plan: P{n}; Price: ${n}; Seats: 2" for n in range(200)]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.15, "0%", "15%"),
        (1290, '"$"#,##0.00', "$1,290.00"),
        (12.5, "#,##0.00\\ [$€-407]", "12.50 €"),
        (-3, "0.0", "-3.0"),
        (501, "00000", "00501"),
        (0.1 + 0.2, "General", "0.3"),
        (datetime.datetime(2026, 3, 14), "d/m/yy", "2026-03-14"),
        (datetime.time(9, 30), "h:mm", "09:30"),
    ],
)
def test_a_cell_reads_as_the_spreadsheet_shows_it(read, value, form, shown):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, value).number_format = form
    book.create_sheet("Costs").append(["Not for customers"])
    book["Costs"].sheet_state = "hidden"
    assert read("a.xlsx", saved(book)) == [(shown, "Sheet, row 1", "Sheet")]


def test_one_column_keeps_its_commas(read):
    assert lines(read("a.csv", "Rule\nNo diving, ever\nShower first, please\n")) == [
        "Rule: No diving, ever",
        "Rule: Shower first, please",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["The café opens.\n\nAt nine.", "It costs €5 – “ok”", "Où?"])
def test_text_reads_the_same_however_it_was_saved(read, text, encoding, end):
    assert read("a.txt", text.replace("\n", end).encode(encoding))[0].text == text


@pytest.mark.parametrize("text", ["q,a\nв 1981 году", "£5", "Où?", "返金"])
def test_short_utf8_is_never_taken_for_a_code_page(read, text):
    assert read("a.txt", text, warn=pytest.fail)[0].text == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Возврат средств", "cp1251"),
        ("Да", "cp1251"),
        ("返金できます", "shift_jis"),
        ("退款政策", "gbk"),
        ("Kto był królem?", "cp1250"),
        ("İade süresi kaç gün?", "cp1254"),
        ("The café opens", "cp1252"),
        ("The café opens", "mac_roman"),
        ("Größe ändern", "cp850"),
    ],
)
def test_a_code_page_is_never_guessed(read, text, encoding):
    with pytest.raises(Unreadable, match=r"line 2 reads .* Save it as UTF-8"):
        read("a.txt", f"Help\n{text}".encode(encoding))


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ('<meta charset="windows-1251">', "cp1251", "Возврат средств"),
        (
            '<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">',
            "shift_jis",
            "返金できます",
        ),
        ('<meta charset="iso-8859-1">', "cp1252", "It’s €5"),
        ('<meta charset="iso-8859-1">', "utf-8-sig", "The café"),
        ('<meta charset="utf-16">', "utf-8", "The café"),
        ('<meta charset="windows-1251">', "utf-16", "Возврат средств"),
        ('<meta charset="no-such">', "utf-8", "The café"),
    ],
)
def test_html_is_read_as_declared(read, declared, encoding, text):
    assert lines(read("a.html", f"{declared}<p>{text}".encode(encoding))) == [text]


def test_only_what_a_reader_sees_is_kept(read):
    page = "<nav>Menu</nav><p>Badgers\n dig &amp; sleep.<!-- x --><script>y()</script><p hidden>z"
    assert lines(read("a.HTML", page)) == ["Badgers dig & sleep."]
    markdown = "---\ntitle: Zoo\ndraft: yes\n---\n#\xa0Birds\n\n**Herons** [wade](https://example.org)."
    assert read("a.md", markdown) == [("Herons wade.", "", "Zoo > Birds")]


def test_a_word_that_is_broken_at_a_lines_end_is_one_word(read):
    pages = pdf("Cover: self-service", "No reim-\nbursement for COVID-\n19 or self-\nservice.")
    assert read("a.pdf", pages)[1] == ("No reimbursement for COVID-19 or self-service.", "page 2", "")


def test_a_pdf_that_only_restricts_editing_is_read(read):
    def locked(password):
        writer = pypdf.PdfWriter(io.BytesIO(pdf("Moles tunnel.")))
        writer.encrypt(password, "owner", algorithm="AES-256")
        writer.write(file := io.BytesIO())
        return file.getvalue()

    assert lines(read("a.pdf", locked(""))) == ["Moles tunnel."]
    with pytest.raises(Unreadable, match="needs a password"):
        read("a.pdf", locked("secret"))


def test_json_is_read_by_item_whatever_its_name(read):
    notes = []
    assert read("a.json", '{"Text": "Foxes hunt.", "id": 7}\n\n{"legs": 4}\n{torn', notes.append) == [
        ("Foxes hunt.", "line 1 (7)", ""),
        ('{"legs": 4}', "line 3", ""),
    ]
    assert notes == ["left out 1 of its lines as not JSON, the first being line 4"]
    assert read("a.jsonl", '[\n {"text": "Otters."},\n "Herons."\n]')[1] == ("Herons.", "item 2", "")


@pytest.mark.parametrize("name", ["a.docx", "a.pptx", "a.xlsx"])
@pytest.mark.parametrize(("part", "limit"), [("big.xml", "1 MB of XML"), ("big.png", "2 MB, so")])
def test_an_office_file_that_unpacks_too_far_is_never_unpacked(read, monkeypatch, name, part, limit):
    with zipfile.ZipFile(file := io.BytesIO(TABLES[name]()), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(part, bytes(3 << 20))
    monkeypatch.setattr(documents, "LARGEST_XML", {name[1:]: 1 << 20})
    monkeypatch.setattr(documents, "LARGEST_UNPACKED", 2 << 20)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(Unreadable, match=f"unpacks to over {limit}"):
        read(name, file.getvalue())


def test_a_sparse_workbook_is_bounded(read, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CELLS", 1000)
    with pytest.raises(Unreadable, match="over 1,000 cells"):
        read("a.xlsx", xlsx(Wide=[[None] * 600 + ["x"]] * 2))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", b"%PDF-1.4 torn", "not a readable PDF"),
        ("a.pdf", pdf(""), "run OCR"),
        ("a.txt", b"\x89PNG" + bytes(range(256)), "not text"),
        ("a.txt", "Да, 5".encode("utf-16-le"), "without a byte-order mark"),
        ("a.html", '<meta charset="utf-8">The café'.encode("cp1252"), "not text in UTF-8"),
        ("a.html", '<meta charset="us-ascii">The café'.encode("cp1252"), "not text in us-ascii"),
        ("a.docx", b"", "not a .docx file"),
        ("a.pptx", xlsx(Prices=PRICES), "not a readable .pptx file"),
        ("a.json", '{"a": 1,\n}', "neither JSON Lines nor JSON .*line"),
        ("a.csv", 'a,b\n1,2\n"open,2\n', "line 3 is not valid CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(read, name, data, cause):
    with pytest.raises(Unreadable, match=cause):
        read(name, data)


_PIECES = '<table> <tr> <td> <th> </table> <h2> <pre> rowspan=3 | - # " , ; [ { } : a 1 é'


@pytest.mark.parametrize("name", ["a.html", "a.md", "a.csv", "a.json", "a.txt"])
@given(st.binary() | st.lists(st.sampled_from([*_PIECES.split(), "\n", " "]), max_size=40).map("".join))
def test_no_bytes_cause_a_crash(read, name, data):
    with contextlib.suppress(Unreadable):
        assert all(section.text.strip() for section in read(name, data))
