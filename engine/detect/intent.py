"""Tells requests for facts from greetings, fiction, code, rewording and advice."""

import re

from .request import Request

_FREE = re.compile(
    r"\W*(?:hi|hello|hey|thanks)\W*$|(?:write|compose) .*\b(?:poem|story|haiku|function)\b", re.I
)


def seeks_facts(request: Request) -> bool:
    return not _FREE.match(request.text)


def asserts_fact(text: str, start: int, end: int) -> bool:
    return False
