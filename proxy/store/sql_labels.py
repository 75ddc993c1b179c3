"""Reads and writes the label history of records in SQL."""

from collections import defaultdict
from itertools import chain

from ...engine.record import Label, counting
from .rows import folded
from .sql_statements import Execute, insert, marks


def add_label(execute: Execute, column: str, seq: int, label: Label) -> None:
    """Inserts a label and its comment. `column` is `record` or `pending`: the table that `seq` is in."""
    cells = seq, label.hallucinated, label.by, label.time, label.reviewer, label.sampled
    insert(execute, f"comeagain_labels ({column}, hallucinated, labeller, time, reviewer, sampled)", [cells])
    if label.comment is not None:
        [(number,)] = execute(
            f"SELECT max(seq + 0) FROM comeagain_labels WHERE {column} = ?", [seq]
        ).fetchall()
        insert(execute, "comeagain_label_comments", [(number, label.comment, folded(label.comment))])


def repeat_label(execute: Execute, seq: int) -> None:
    """Copies a record's effective label into its own columns, where filters read it."""
    labels = labels_of(execute, "record", [seq])[seq]
    cells = [counting(labels).hallucinated if labels else None, any(label.sampled for label in labels), seq]
    execute("UPDATE comeagain_records SET hallucinated = ?, sampled = ? WHERE seq = ?", cells)


def labels_of(execute: Execute, column: str, numbers: list[int]) -> defaultdict[int, list[Label]]:
    labels: defaultdict[int, list[Label]] = defaultdict(list)
    statement = (
        f"SELECT {column}, hallucinated, labeller, comment, time, reviewer, sampled FROM comeagain_labels "
        "LEFT JOIN comeagain_label_comments USING (seq) "
        f"WHERE {column} IN {marks(len(numbers))} ORDER BY seq"
    )
    rows = execute(statement, numbers).fetchall() if numbers else []
    for seq, wrong, by, comment, when, reviewer, sampled in rows:
        labels[seq].append(Label(bool(wrong), by, comment, when, bool(reviewer), bool(sampled)))
    return labels


def label_numbers(execute: Execute, records: list[int]) -> list[int]:
    statement = f"SELECT seq FROM comeagain_labels WHERE record IN {marks(len(records))}"
    return [*chain(*execute(statement, records).fetchall())] if records else []
