"""Turns the bytes of a user's file into text."""

import json


class NotText(ValueError):
    """Says what is wrong, as the rest of a sentence about the file."""


def decode_text(data: bytes) -> str:
    """From UTF-8, UTF-16 or Windows-1252, with plain line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        if not before.isascii():
            line = before.count(b"\n") + 1
            raise NotText(f"is not valid text from line {line} on") from None
        text = data.decode("cp1252", errors="replace")  # As Excel and Notepad save on Windows.
    if "\0" in text[:4096]:
        raise NotText("is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
