"""Prints a request's answer, its verdict and the steps that led to them, for `comeagain ask`."""

from collections.abc import Iterator

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from ..engine.explanation import Wording
from ..engine.reprompt.pause_token import PAUSE
from ..engine.story import ShownAnswer, ShownToken, Step, Story
from ..engine.verdict import Verdict, is_in_call

UNSURE = 0.5
"""Tokens below this probability are coloured and followed by the figure, which shows without colour too."""

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red", "neutral": "default"}


def print_story(question: str, story: Story, finish_reason: str | None, details: bool) -> None:
    """Print the question, the answer, the verdict and each step. `details` also explains the figures."""
    explanation = story.explanation
    headline = Text(f"{explanation.headline}. ", f"bold {_COLOURS[explanation.tone]}")
    outcome = [Text.assemble(headline, _plain(explanation.summary))]
    if finish_reason == "content_filter" and not explanation.withheld:
        outcome.append(Text("The model's server stopped the answer with a content filter of its own."))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Question", _plain(question))
    if story.first:
        table.add_row("First answer", Group(*_answer(story.first)))
    table.add_row("Answer", Group(*_answer(story.delivered)))
    table.add_row("Verdict", Group(*outcome))
    for number, step in enumerate(story.steps, 1):
        table.add_row()
        table.add_row(f"{number}. {step.title}", Group(*_step(step, details)))
    Console().print(table)


def _plain(text: str, style: str = "") -> Text:
    """Replace control characters, which a terminal would obey, one for one so that offsets stay valid."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text), style)


def _answer(shown: ShownAnswer) -> Iterator[Text]:
    text, verdict = _plain(shown.answer or ""), shown.hallucination
    spans = verdict.spans if isinstance(verdict, Verdict) else []
    for span in spans:
        if not is_in_call(span.path):
            text.stylize("bold underline red", span.start, span.end)
    yield text + _plain(shown.addition) or Text("(withheld)" if shown.answer is None else "(empty)", "dim")
    if isinstance(verdict, Verdict):
        yield from (_plain(line, "dim") for line in dict.fromkeys(_grounds(verdict)))


def _grounds(verdict: Verdict) -> Iterator[str]:
    """Yield the reasons for a verdict: its score, flagged spans, quoted evidence and the judge's notes."""
    if verdict.score is not None:
        caveat = "" if verdict.calibrated else ", not calibrated for this model"
        yield f"Doubt {verdict.score:.2f}, flagged from {verdict.threshold:.2f}{caveat}"
    for span in verdict.spans:
        kind = "wrong citation" if span.kind == "citation" else span.kind or "doubtful"
        yield f"{kind.capitalize()}: {span.text}" + (
            f" (it should cite {span.source})" if span.source else ""
        )
    for check in verdict.evidence.sentences if verdict.evidence else []:
        if check.quote:
            yield f"{check.source or 'A source'} says: “{check.quote}”"
        if check.explanation:
            yield f"The judge: {check.explanation}"
    if verdict.judge and verdict.judge.explanation:
        yield f"The judge: {verdict.judge.explanation}"


def _step(step: Step, details: bool) -> Iterator[Text]:
    yield _plain(step.text)
    if step.tokens:
        yield Text().join(map(_shaded, step.tokens))
    for wording in step.wordings:
        yield from _wording(wording, details)
    if step.prompt:
        prompt = _plain(step.prompt if PAUSE in step.prompt else f"Sent: {step.prompt}")
        prompt.highlight_words([PAUSE], "blue")
        yield prompt
    figures = [f"{figure.name} {figure.value:.2f}" for figure in step.figures]
    if details:
        yield from (
            Text(f"{name}. {each.meaning}", "dim") for name, each in zip(figures, step.figures, strict=True)
        )
    elif figures:
        yield Text(", ".join(figures), "dim")


def _shaded(piece: ShownToken) -> Text:
    if piece.probability is None or piece.probability >= UNSURE:
        return _plain(piece.text)
    style = "red" if piece.probability < UNSURE / 2 else "yellow"
    return _plain(piece.text, style) + Text(f"({piece.probability:.0%})", "dim")


def _wording(wording: Wording, details: bool) -> Iterator[Text]:
    mark = "*" if wording.chosen else "x" if wording.rejected else "-"
    yield _plain(f"{mark} {wording.text or '(not shown)'}", "bold" if wording.chosen else "")
    scores = [f"{name} {value:.2f}" for name, value in wording.scores.items()] if details else []
    yield Text(f"  {', '.join([wording.kind.capitalize(), *scores])}. {wording.remark}", "dim")
