"""Finds the parts of a message that must reach the model as they were written."""

import re
from collections.abc import Iterable

from ..language import is_foreign
from ..text import WORD, Range, sentences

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


def literal_ranges(text: str) -> list[Range]:
    """Code, data, quotations and addresses."""
    blocks = _ranges(_BLOCK, text)
    return _merge([*blocks, *_ranges(_INLINE, mask(text, blocks))])


def protected_ranges(text: str) -> list[Range]:
    """All that a pause must not split."""
    literals = literal_ranges(text)
    prose = mask(text, literals)
    if is_about_wording(prose):
        return [(0, len(text))]
    foreign = [(start, end) for start, end in sentences(prose) if not is_english(prose[start:end])]
    phrases = [span for pattern in (_NAME, _QUANTITY, FORMAT) for span in _ranges(pattern, prose)]
    return _merge([*literals, *foreign, *phrases])


def is_about_wording(prose: str) -> bool:
    """Whether the message's own words are the task's material, as in "Translate this: ..."."""
    return _ABOUT_WORDING.search(prose) is not None


def is_english(sentence: str) -> bool:
    return not is_foreign(WORD.findall(sentence.lower()), wary=True)


def mask(text: str, ranges: Iterable[Range]) -> str:
    """`text` with each of the ordered ranges turned into one long word."""
    pieces, position = [], 0
    for start, end in ranges:
        pieces += [text[position:start], "X" * (end - start)]
        position = end
    return "".join([*pieces, text[position:]])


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
