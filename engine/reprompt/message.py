"""Finds the parts of a message that may change: the sentence to reword, and the prose that may get pauses."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ..claims import find_question, is_factual
from ..claims.kinds import wants_facts
from ..prompt import Prompt
from ..text import WORD, Range, language_of, masked, sentences, words

MIN_WORDS = 3
MAX_CHARACTERS = 400
RAMBLING_WORDS = range(30, 400)

# Every repeat that can fail is bounded, so that no message takes quadratic time.
_BLOCK = re.compile(
    r"""(?s:(?P<fence>```|~~~|\"\"\"|\$\$).*?(?:(?P=fence)|\Z))
    | (?s:<(?P<tag>code|pre|script|style|quote|blockquote)\b.*?(?:</(?P=tag)>|\Z))
    | ^(?:[ ]{4}|\t|[ ]{0,3}[>|{}\[$]).*
    | ^[ ]{0,3}(?:def|class|import|from|for|if|elif|while|with|return|SELECT|FROM|WHERE|JOIN|AND|OR)[ ]
      (?=.{0,200}(?:[=_(*]|:$|\bimport\b|\bas\b)).*
    | ^.*(?:[{}]|\);|[ ][=:+]?=[ ].{0,200};)[ \r]?$""",
    re.MULTILINE | re.VERBOSE,
)
_INLINE = re.compile(
    r"""`[^`\n]{1,500}` | "[^"]{1,2000}" | “[^“”]{1,2000}” | «[^«»]{1,2000}»
    | (?<!\w)['‘](?:[^'‘’\n]|(?<=\w)['’](?=\w)){1,500}['’](?!\w)
    | \$[^\s$\d][^$\n]{0,200}\$ | \{[^{}\n]{0,500}\} | <[^\s<>][^<>\n]{0,200}>
    | (?<![\w.+-])(?:https?://|www\.|[\w.+-]{1,64}@)\S*[^\s.,;:!?)]""",
    re.VERBOSE,
)
_SQL = re.compile(
    r"""\b(?:select\b.{1,1000}?\bfrom | insert\s{1,9}into | update\s\S{1,200}\s{1,9}set | delete\s{1,9}from
    | (?:create|alter|drop)(?:\s\w{1,12}){0,2}\s(?:table|view|index) | with\s\w{1,64}\sas(?=\s?\())\b
    .*?(?:;|\n\r?\n|\Z)""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_DATA_MARK = re.compile(r"^\s|^#|^--|^(?:- )?[a-z_][\w.-]*: ?|\S[,;\t|][^\s\d]")
"""An indent, a comment, a key, or a delimiter with no space after it."""
_NAME = re.compile(r"\b[A-Z][\w'’-]{0,40}(?: (?:(?:of|and|on|upon|in|for)(?: the)? )?[A-Z][\w'’-]{0,40})+")
_QUANTITY = re.compile(r"(?<![\d.,])\d[\d.,]{0,30}(?: [^\W\d]{1,20})? (?:per|to|by|and|out of) \w+")
FORMAT = re.compile(
    r"""\b(?:(?:answer|reply|respond|format|output|return)\b[^.?!\n]{0,40}?\b(?:in|as|with|using|only)\b
    | (?:in|as)[ ](?:an?[ ])?(?:valid[ ])?(?:json|yaml|xml|csv|markdown|table|list|bullets?)\b
    | in[ ](?:\w+[ ]){1,3}(?:words?|sentences?|lines?|paragraphs?)\b
    | yes[ ]or[ ]no\b | step[ ]by[ ]step\b)[^,.?!\n]*""",
    re.IGNORECASE | re.VERBOSE,
)
_ABOUT_WORDING = re.compile(
    r"(?:^|[.!?:] |\b(?:please|you) )(?:translate|proofread|re-?write|rephrase|paraphrase|repeat|correct"
    r"|fix|edit|spell|transcribe|classify|count)\b",
    re.IGNORECASE | re.MULTILINE,
)
_LABELS = ("q", "question", "query")
_CHAT_STOP = re.compile(r"(?<=[^\s.]{3}[.!])\s+|(?<=\.\.\.)\s+|(?<=[?…])\s+")
"""In chat, a sentence need not start with a capital."""
_MARKS = ("?", "？", "؟")
_MASK = "X"


class SplitMessage(NamedTuple):
    """A message, split into its question and the text before and after it."""

    before: str
    text: str
    after: str

    def reworded(self, wording: str) -> str:
        """The whole message, with `wording` in place of the question."""
        return self.before + wording + self.after


def rewordable_question(message: str) -> SplitMessage | None:
    """The message's question, if it is the user's own, and safe to put in other words."""
    prose = _without_literals(message)
    own = _after_document(prose)
    if is_about_wording(prose) or not (found := find_question(prose[own:])):
        return None
    start, end = own + found[0], own + found[1]
    label, colon, rest = prose[start:end].partition(": ")
    if colon and label.lower() in _LABELS:
        start = end - len(rest.lstrip(" "))
    sentence, text = prose[start:end], message[start:end]
    # Only in English can the rules tell whether the rest of a message uses the question as material.
    if text != message.strip() and not is_english(prose):
        return None
    is_field = ": " in sentence or (text != message.strip() and _DATA_MARK.search(sentence))
    if is_field or len(WORD.findall(sentence)) < MIN_WORDS or not _asks(text, sentence):
        return None
    return SplitMessage(message[:start], text, message[end:])


def whole_as_question(message: str) -> SplitMessage | None:
    """The whole message as the question, if it is one line and asks something.

    It can be restated even if none of its sentences may be paraphrased.
    """
    text = message.strip()
    asks = text and _asks(text, text.rstrip("\"'”’")) and not is_about_wording(text)
    return SplitMessage(*message.partition(text)) if asks else None


def buried_question(message: str, drop_chat: bool) -> SplitMessage | None:
    """The question in a long chatty English paragraph, set apart from the chat in the user's own words.

    The chat goes first, as background, or is dropped. Other requests keep their order, since one may depend
    on another.
    """
    prose = _without_literals(message).rstrip()
    if "\n" in message.strip() or len(WORD.findall(prose)) not in RAMBLING_WORDS:
        return None
    holds_material = is_about_wording(prose) or _asks_for_summary(prose) or _after_document(prose)
    if holds_material or not (is_english(prose) and is_factual(Prompt.of(prose))):
        return None
    edges = [0, *(stop.end() for stop in _CHAT_STOP.finditer(prose)), len(prose)]
    places = [slice(start, end) for start, end in pairwise(edges) if start < end]
    asking = max(places, key=lambda place: _asks_for_facts(prose[place]))
    text = message[asking].strip()
    if len(places) < 2 or len(text) > MAX_CHARACTERS or _asks_for_facts(prose[asking]) < 0.5:
        return None
    talk, earlier, later = [], [], []
    for place in places:
        if place != asking:
            sentence = message[place].strip()
            requests = earlier if place.start < asking.start else later
            (requests if sentence.endswith(_MARKS) or FORMAT.search(sentence) else talk).append(sentence)
    background = f'Background: "{" ".join(talk)}"\n\n' if talk and not drop_chat else ""
    return SplitMessage(
        background + "".join(f"{each}\n\n" for each in earlier),
        text if text.endswith(_MARKS) else text.rstrip(".!… ") + "?",
        "".join(f"\n\n{each}" for each in later),
    )


def _asks_for_facts(sentence: str) -> float:
    """The probability that a sentence asks for facts, or that one of its parts between commas does."""
    return max(map(wants_facts, (sentence, *(part for part in sentence.split(", ") if part.count(" ") > 2))))


def _asks(text: str, prose: str) -> bool:
    """Whether `text` is one short line that asks something. `prose` is the same without its literals."""
    if len(text) > MAX_CHARACTERS or "\n" in text:
        return False
    if prose.endswith(_MARKS):
        return True
    # A line that ends in a colon or a literal presents material, as in: Explain `x = 1`
    ends_in_literal = prose.endswith(_MASK) and not text.endswith(_MASK)
    return not (ends_in_literal or prose.endswith(":")) and is_factual(Prompt.of(prose))


def _asks_for_summary(prose: str) -> bool:
    return not {"summarise", "summarize"}.isdisjoint(words(prose))


def _after_document(prose: str) -> int:
    """The offset after a pasted document, or 0 if there is none.

    A document follows an opening such as "Summarise this:", and runs to the last blank line.
    """
    ranges = sentences(prose)
    if len(ranges) < 2 or not (prose[ranges[0][1] - 1] == ":" or _asks_for_summary(prose[slice(*ranges[0])])):
        return 0
    last_paragraph = max(map(prose.rstrip().rfind, ("\n\n", "\n\r\n")))
    return last_paragraph if last_paragraph > ranges[1][0] else len(prose)


def literal_ranges(text: str) -> list[Range]:
    """The ranges that must stay letter for letter: code, data, quotations and addresses."""
    blocks = _ranges(_BLOCK, text)
    return _merge([*blocks, *_ranges(_INLINE, masked(text, blocks, _MASK))])


def protected_ranges(text: str) -> list[Range]:
    """The ranges that a pause must not split."""
    literals = literal_ranges(text)
    prose = masked(text, literals, _MASK)
    if is_about_wording(prose):
        return [(0, len(text))]
    foreign = [(start, end) for start, end in sentences(prose) if not is_english(prose[start:end])]
    phrases = [span for pattern in (_NAME, _QUANTITY, FORMAT) for span in _ranges(pattern, prose)]
    return _merge([*literals, *foreign, *phrases, *_ranges(_SQL, prose), *_data_lines(prose)])


def _data_lines(text: str) -> Iterator[Range]:
    """Unfenced YAML, CSV, logs or code: from a line that is not laid out as prose, to the next blank one."""
    is_data, start = False, 0
    for line in text.split("\n") if "\n" in text.strip() else ():
        bare = line.rstrip()
        is_prose = bare.rstrip("\"'”’)").endswith(tuple(".?!:")) and not _DATA_MARK.search(bare)
        is_data = bool(bare) and (not is_prose or (is_data and not bare.endswith("?")))
        if is_data:
            yield start, start + len(line)
        start += len(line) + 1


def is_about_wording(prose: str) -> bool:
    """Whether the message's own words are the task's material, as in "Translate this: ..."."""
    return _ABOUT_WORDING.search(prose) is not None


def is_english(sentence: str) -> bool:
    return language_of(sentence) in ("en", None)


def _without_literals(text: str) -> str:
    """`text` with each literal turned into one long word, so that no rule reads it as prose."""
    return masked(text, literal_ranges(text), _MASK)


def _ranges(pattern: re.Pattern[str], text: str) -> list[Range]:
    return [match.span() for match in pattern.finditer(text)]


def _merge(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
