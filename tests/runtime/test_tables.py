import contextlib
import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.errors import ComeAgainError
from comeagain.runtime.rows import Row
from comeagain.runtime.tables import read_records
from support.documents import xlsx

ROWS = [
    {"question": 'Who wrote "Emma", roughly?', "gold_answer": "Austen"},
    {"question": "Où?", "gold_answer": "7"},
]
CSV = 'question,gold_answer\n"Who wrote ""Emma"", roughly?",Austen\nOù?,7\n'
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "big-endian.csv": f"\ufeff{CSV}".encode("utf-16-be"),
    "unicode.txt": 'Question\tGold Answer\nWho wrote "Emma", roughly?\tAusten\nOù?\t7\n'.encode("utf-16"),
    "semicolons.csv": (
        "sep=;\n" + CSV.replace(",", ";").replace("; ", ", ").replace("\n", ";\n;;\n")
    ).encode(),
    "titled.csv": f"Our quiz of 2026,\n\n{CSV}".encode(),
    "pasted.csv": f"```csv\n{CSV}```\n".encode(),
    "from a chat.csv": f"Here is the table:\n\n```csv \n{CSV}```\n\nLet me know, if you need more.".encode(),
    "tildes.csv": f"\n~~~\n{CSV}~~~".encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSON_LINES.replace("\n", "\n\n").encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "no-suffix": JSON_LINES.replace('"7"', "7").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")

    def read(name, data, **options):
        (folder / name).write_bytes(data)
        return read_records(folder / name, **options)

    return read


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert [{key: record.text(key) for key in ROWS[0]} for record in read(name, SAVED[name])] == ROWS


def test_a_workbook_is_read_from_its_main_sheet(read):
    sheets = {"Read me": [["Exported today"]], "Quiz": [["Our quiz"], [], ["Question", "Gold answer"]]}
    sheets["Quiz"] += [[ROWS[0]["question"], "Austen"], ["Où?", 7]]
    rows = read("quiz.xlsx", xlsx(**sheets))
    assert [row.fields for row in rows] == ROWS
    assert rows[0].where.endswith("quiz.xlsx, Quiz, row 4")


@pytest.mark.parametrize("groups", [["Input", "Expected"], ["Asked", "Expected"], ["Quiz", None]])
def test_a_row_of_groups_above_the_header_is_no_header_and_no_question(read, groups):
    sheet = [groups, ["Question", "Gold answer"], [ROWS[0]["question"], "Austen"], ["Où?", 7]]
    assert [row.fields for row in read("two.xlsx", xlsx(Quiz=sheet))] == ROWS


def test_a_header_cell_that_is_merged_over_two_rows_names_its_column(read):
    sheet = [
        ["Question", "Gold", None],
        [None, "Answer", "Source"],
        ["Who?", "Austen", "Emma"],
        ["Où?", 7, "x"],
    ]
    first, _ = read("merged.xlsx", xlsx(Quiz=sheet))
    assert first.fields == {"question": "Who?", "answer": "Austen", "source": "Emma"}


def test_a_first_row_of_short_words_is_no_header(read):
    rows = read("a.csv", b"question,,kind\nWho,x,text\nWhere,y,image\nWhen,z,sound\n")
    assert [row.text("question") for row in rows] == ["Who", "Where", "When"]


def test_a_fence_inside_a_cell_is_text_and_a_second_block_is_named(read):
    code = "Fix this:\n```python\nprint(1)\n```\nThanks"
    (row,) = read("a.csv", f'```\nquestion,answer\n"{code}",Done\n```\n'.encode())
    assert row.text("question") == code
    with pytest.raises(ComeAgainError, match="line 6: a second code block"):
        read("a.csv", b"```\nquestion\nWho?\n```\nOr:\n```\nquestion\nWhy?\n```")


@pytest.mark.parametrize("header", ["prompt", "My own name"])
def test_one_column_keeps_its_commas(read, header):
    lines = ["Paris, London", "Yes, or no?", "Well,  then"]
    rows = read("a.csv", "\n".join([header, *lines]).encode())
    assert [list(row.fields.values()) for row in rows] == [[line] for line in lines]


def test_a_header_may_hold_any_sign(read):
    (row,) = read("a.csv", b"question,score (%)\nWhy?,80\n")
    assert row.fields == {"question": "Why?", "score_(%)": "80"}


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.jsonl", '{"q": 1, "contexts": ["A", "B"]}', ["A", "B"]),
        ("a.csv", "q,contexts\n1,\"['A', 'B']\"", ["A", "B"]),
        ("a.csv", "q,contexts\n1,\"['A'\n 'B']\"", ["A", "B"]),
        ("a.jsonl", '{"q": 1, "context": {"parking": false}}', ['{"parking": false}']),
        ("a.csv", 'q,context\n1,"{""parking"": false}"', ['{"parking": false}']),
        ("a.csv", "q,context\n1,[1] A [2]", ["[1] A [2]"]),
        ("a.jsonl", '{"q": 1, "context": [{"text": "A", "source": "faq"}]}', ["A"]),
    ],
)
def test_a_context_is_found_in_its_usual_shapes(read, name, data, texts):
    assert [passage.text for passage in read(name, data.encode())[0].context()] == texts


def test_a_tab_file_may_hold_bare_quotes(read):
    assert read("a.tsv", b'q\ta\n"Hey Jude" is by?\tThe Beatles\n')[0].text("q") == '"Hey Jude" is by?'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"q,a\n", "has no rows"),
        ("a.csv", b'q,a\n"x\ny",1\n1,2,3\n', "line 4: 3 cells under 2 headers"),
        ("a.csv", b'q,a\n1,2\n"open,2\n3,4\n', "line 3: not valid CSV"),
        ("a.csv", b"q,Q\n1,2\n", 'line 1: there are two columns named "q"'),
        ("a.csv", bytes(range(256)), "not text"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "damaged"),
        ("a.jsonl", b'{"q": 1}\n{"q": 2\n{"q": 3}\n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"q": 1}\n\n7\n', "line 3: expected an object"),
        ("a.json", b'[{"q": 1}, []]', "item 2: expected an object"),
        ("a.json", b'[\n{"q": 1}\n{"q": 2}]', "line 3: not valid JSON"),
        ("a.json", b'[{"q": 1},]', "line 1: not valid JSON"),
        ("a.json", b'[{"q": 1}', "line 1: not valid JSON"),
        pytest.param("a.json", b"[" * 200_000, "nested too deeply", id="deep"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_a_bad_file_is_named_with_the_line_and_the_cause(read, name, data, message):
    with pytest.raises(ComeAgainError, match=f"{name}.*{message}"):
        read(name, data)


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(ComeAgainError, match=r"Cannot read data/missing\.csv: No such file"):
        read_records("data/missing.csv")


def test_limits_are_stated_when_they_are_passed(read, monkeypatch):
    monkeypatch.setattr("comeagain.runtime.tables.MAX_ROWS", 1)
    assert len(read("a.csv", CSV.encode(), limit=1)) == 1
    with pytest.raises(ComeAgainError, match="more than 1 rows"):
        read("a.csv", CSV.encode())
    monkeypatch.setattr("comeagain.runtime.tables.MAX_BYTES", 20 << 20)
    packed = gzip.compress(b"a" * (22 << 20), 1)
    tracemalloc.start()
    try:
        with pytest.raises(ComeAgainError, match="more than 20 MiB"):
            read("a.gz", packed)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def _delimited(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


MANY = [{"question": f'Où est "{number}"?\nÀ 北京, 🙂', "answer": str(number)} for number in range(400)]
LARGE = {
    "a.csv": _delimited(MANY, ",").encode(),
    "a.tsv": _delimited(MANY, "\t").encode(),
    "a.txt": _delimited(MANY, "\t").encode("utf-16"),
    "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in MANY).encode(),
    "a.json": json.dumps(MANY, ensure_ascii=False).encode(),
    "a.csv.gz": gzip.compress(f"```\n{_delimited(MANY, ',')}```".encode()),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_limit_reads_only_the_start_of_a_file_wherever_that_is_cut(read, name, monkeypatch, caplog):
    whole = read(name, LARGE[name])
    monkeypatch.setattr("comeagain.runtime.tables._read", None)
    for cut in range(5000, 5060):
        monkeypatch.setattr("comeagain.runtime.tables._START_SIZES", (100, cut, 9000, 9002, 9004))
        assert read(name, LARGE[name], limit=55) == whole[:55]
    assert not caplog.records


def test_a_fault_among_the_first_rows_is_named_under_a_limit_too(read, monkeypatch):
    monkeypatch.setattr("comeagain.runtime.tables._START_SIZES", (5000,))
    with pytest.raises(ComeAgainError, match="line 3: 3 cells"):
        read("a.csv", b"q,a\n1,2\n1,2,3\n" + b"1,2\n" * 5000, limit=5)


@pytest.mark.parametrize("limit", [None, 1])
def test_a_table_that_is_not_unicode_is_refused_at_its_first_such_line(read, monkeypatch, limit):
    monkeypatch.setattr("comeagain.runtime.tables._START_SIZES", (100, 5000))
    table = "question,answer\r\nWho is king?,Carl\r\n" + "Who was king?,Władysław\r\n" * 500
    with pytest.raises(ComeAgainError, match=r"a\.csv: .* line 3 reads .*W\ufffdadys.*CSV UTF-8"):
        read("a.csv", table.encode("cp1250"), limit=limit)


def test_a_hub_name_carries_its_config_and_split(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "rows.jsonl").write_text(JSON_LINES)
    load, asked = datasets.load_dataset, []

    def load_locally(name, config, **options):
        asked.append((name, config))
        files = {"dev": str(tmp_path / "rows.jsonl")}
        return load("json", data_files=files, cache_dir=str(tmp_path), **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    assert [record.fields for record in read_records("org/quiz:rc.nocontext@dev")] == ROWS
    assert [record.where for record in read_records("org/quiz", limit=1)] == ["org/quiz, row 1"]
    assert asked == [("org/quiz", "rc.nocontext"), ("org/quiz", None)]
    with pytest.raises(ComeAgainError, match=r"no file org/quiz, and no hub data set.*test"):
        read_records("org/quiz@test")


@pytest.mark.parametrize(
    "value",
    [
        ["A", "B"],
        '["A", "B"]',
        "['A', 'B']",
        "A | B",
        {"text": ["A", "B", "A"]},
        {"value": "A", "aliases": ["B"]},
    ],
)
def test_a_list_is_found_in_its_usual_shapes(value):
    assert Row("here", {"gold": value}).texts("gold", separator="|") == ["A", "B"]


def test_a_bad_cell_is_named():
    record = Row("a.csv, line 2", {"q": " ", "wrong": "maybe", "list": [1]})
    for read_cell, message in [
        (lambda: record.text("q"), '"q" is empty'),
        (lambda: record.text("list"), '"list" must be text'),
        (lambda: record.text("answer"), 'there is no column "answer". The columns are: q, wrong, list'),
        (lambda: record.flag("wrong"), "\"wrong\" is 'maybe'"),
    ]:
        with pytest.raises(ComeAgainError, match=f"a.csv, line 2: {message}"):
            read_cell()


@given(
    st.lists(st.tuples(*[st.text('ab ,;\t"\né').map(lambda text: f"x{text}y")] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_spreadsheet_writes_is_read_back(read, rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("q", "a"), *rows])
    assert [(r.text("q"), r.text("a")) for r in read("any.csv", file.getvalue().encode())] == rows


@given(st.binary() | st.text('{}[]",:;\n\t\\a1 ').map(str.encode))
def test_no_bytes_cause_a_crash(read, data):
    with contextlib.suppress(ComeAgainError):
        assert read("any", data)
