"""`comeagain export`, and reading its files back."""

import csv
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from typer.testing import CliRunner

from comeagain.cli.main import build_app
from comeagain.engine.errors import ComeAgainError
from comeagain.engine.record import COLUMNS, decode, encode, from_row, to_cells, to_row
from comeagain.proxy.store.database import DAY
from support.stores import DATABASES, fill, record

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "\n=1", "＝1", "'=1"]


def export(store, out, *flags):
    arguments = ["export", "--store", store, "--out", out, *flags]
    return CliRunner().invoke(build_app(("export",)), list(map(str, arguments)), catch_exceptions=False)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(
            csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file.read().splitlines())
        )


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_records_come_back_whole_but_for_their_owner(location, tmp_path, name):
    texts = [*FORMULAS, "", 'a,"b";c\nd', "北京\u2028😀", "'"]
    records = [
        record(str(n), text=text, age=n, hallucinated=True, comment=text) for n, text in enumerate(texts)
    ]
    fill(location, records)
    assert f"{len(texts)}." in export(location, out := tmp_path / name).stderr
    assert list(map(from_row, rows(out))) == [structs.replace(each, owner="") for each in records]
    assert out.stat().st_mode & 0o077 == 0


@given(st.sampled_from(FORMULAS) | st.text("=+-@' \t\r\na1"))
def test_no_cell_starts_a_formula(text):
    made = record(text, "", text=text, model=text, team=text, comment=text, by=text, request_id=text)
    cells = to_cells(made)
    assert not any(cell.lstrip().startswith(tuple("=+-@＝")) or cell[:1] in ("\t", "\r") for cell in cells)
    assert from_row(dict(zip(COLUMNS, cells, strict=True))) == made


@pytest.mark.parametrize("location", DATABASES, indirect=True)
def test_it_takes_the_filters_of_the_list(location, tmp_path):
    old = record("old", "bob", age=9 * DAY, team="sales", text="A refund")
    fill(location, [old, record("clear", flagged=False, age=1), record("big", model="big")])
    for flags, expected in [
        ([], "big clear old"),
        (["--no-flagged"], "clear"),
        (["--flagged", "--no-labelled", "--since", int(old.time + DAY)], "big"),
        (["--team", "sales", "-q", "REFUND", "--since", "2020-01-01"], "old"),
        (["--model", "big", "--labelled"], ""),
    ]:
        lines = export(location, "-", *flags).stdout.splitlines()
        assert [json.loads(line)["id"] for line in lines] == expected.split()


def test_a_failed_export_names_the_cause_and_spoils_no_file(location, tmp_path):
    fill(location, [record("a")])
    (out := tmp_path / "out.csv").write_text("earlier")
    for arguments, message in [
        ((location, out, "--since", "yesterday"), "--since takes a time"),
        ((tmp_path / "missing.db", out), "There is no store"),
        (("off", out), "store is off"),
        ((location, location), "already in use"),
        ((location, tmp_path), "is a folder"),
    ]:
        with pytest.raises(ComeAgainError, match=message):
            export(*arguments)
    assert (out.read_text(), export(location, "-").stdout.count("\n")) == ("earlier", 1)


def test_a_cell_that_a_spreadsheet_cut_short_is_named():
    row = dict(zip(COLUMNS, to_cells(record("a")), strict=True))
    assert from_row(row | {"hallucinated": "TRUE", "my note": "x"}).hallucinated
    with pytest.raises(ComeAgainError, match=r"'a' .* `conversation` is not whole"):
        from_row(row | {"conversation": row["conversation"][:20]})


@pytest.mark.parametrize(
    ("stored", "code"), [('Reprompting needs the "reprompt" extra.', "not_installed"), ("odd", "error")]
)
def test_a_stored_reason_that_is_no_code_becomes_one(stored, code):
    values, row = msgspec.to_builtins(record("a")), to_row(record("a"))
    values["verdict"]["reprompt"] = row["hallucination"]["reprompt"] = {"reason": stored}
    assert decode(encode(values)).verdict.reprompt.reason == from_row(row).verdict.reprompt.reason == code
