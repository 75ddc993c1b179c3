"""Evidence and answers are cut without losing or changing a character."""

import json

from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.verify.corpus import MOST_WINDOWS, Corpus
from comeagain.engine.verify.stretches import STRETCH_BYTES, parts_of
from comeagain.engine.verify.windows import HEADER_CHARACTERS, WINDOW_BYTES, Piece, windows_of

BITS = [
    '{"a": ',
    "[",
    "]",
    "}",
    ", ",
    '"x, y"',
    "\\",
    "'",
    "\n",
    "\n\n",
    "# Title\n",
    "word ",
    "語。",
    "😀",
    "z" * 90,
]
TEXTS = st.lists(st.tuples(st.sampled_from(BITS), st.integers(1, 60)), max_size=12).map(
    lambda runs: "".join(bit * count for bit, count in runs)
)


def pieces(text, **fields):
    return [piece for window in windows_of([Piece("tool", text, **fields)]) for piece in window]


@given(TEXTS)
def test_pieces_fit_and_add_up_to_the_text(text):
    cut = pieces(text)
    assert "".join(piece.text for piece in cut) == text
    assert max(len(piece.text.encode()) for piece in cut) <= WINDOW_BYTES
    assert max(len(piece.header) for piece in cut) <= 3 * HEADER_CHARACTERS


@given(TEXTS, st.integers(0, 500))
def test_parts_cover_the_rest_of_an_answer(text, start):
    parts = list(parts_of(text, start))
    assert "".join(text[part.start : part.end] for part in parts) == text[start:]
    assert all(0 <= part.lead <= part.start < part.end for part in parts)
    assert all(len(text[part.start : part.end].encode()) <= STRETCH_BYTES for part in parts)


def test_records_stay_whole_under_their_key_and_their_call():
    orders = [{"id": number, "items": ["lamp, brass", "rug"], "paid": True} for number in range(60)]
    _, *later = cut = pieces(json.dumps({"orders": orders}), header="list_orders {}")
    assert len(cut) > 3
    for piece in later:
        assert piece.text.lstrip().startswith('{"id"') and piece.text.count('"id"') == piece.text.count(
            '"paid"'
        )
        assert piece.header.startswith("list_orders") and '"orders": [' in piece.header


def test_rows_stay_whole_under_their_heading_and_their_header():
    rows = "".join(f"| Plan {number} | ${number} |\n" for number in range(200))
    _, *later = pieces(f"# Prices\n\n| Plan | Monthly price |\n|---|---|\n{rows}")
    assert {(piece.text[0], piece.text[-1], piece.header) for piece in later} == {
        ("|", "\n", "# Prices | Plan | Monthly price |")
    }


def test_a_long_key_is_not_repeated_for_each_item():
    text = json.dumps({"k" * 100_000: [[1]] * 20_000})
    assert sum(len(piece.header) + len(piece.text) for piece in pieces(text)) < 1.3 * len(text)


def test_long_evidence_is_searched_and_the_latest_result_is_always_read():
    filler = "Shelves in the depot hold crates of tinned fruit. " * 2000
    passage = Piece("document", f"{filler}The Titanic sank in 1912. {filler}", origin="context")
    corpus = Corpus([Piece("tool", '{"ok": false}', origin="tool"), passage])
    windows = corpus.bearing_on("The Titanic sank in 1915.", "")
    read = "".join(piece.text for window in windows for piece in window)
    assert "sank in 1912" in read and '"ok": false' in read and len(windows) < MOST_WINDOWS
    assert len(corpus.bearing_on("Судно затонуло весной.", "")) == MOST_WINDOWS


def test_equal_matches_come_in_the_same_order_in_every_process():
    names = ["oak", "elm", "ash", "yew", "fir", "pine", "birch", "larch"]
    lines = [Piece("document", name) for name in names]
    assert Corpus(lines, [(line,) for line in lines]).matching(" ".join(names)) == lines
