"""Server-sent events, for any chunk boundaries and line ends."""

Frame = tuple[bytes, bytes | None]
"""An event's other lines (name, id, comments), each with its line end, and its data if it has any."""

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"[DONE]"
_BOM = b"\xef\xbb\xbf"


def write_frame(head: bytes, data: bytes | None) -> bytes:
    if data is None:
        return head + b"\n"
    return b"%bdata: %b\n\n" % (head, data.replace(b"\n", b"\ndata: "))


class FrameParser:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_carriage_return = False

    def feed(self, data: bytes) -> list[Frame]:
        data = self._with_plain_line_ends(data)
        # Looking only at the new bytes keeps one very long line linear.
        ends_event = b"\n\n" in data or (data.startswith(b"\n") and self._unfinished.endswith(b"\n"))
        if not ends_event:
            self._unfinished += data
            return []
        *blocks, rest = (bytes(self._unfinished) + data).split(b"\n\n")
        self._unfinished = bytearray(rest)
        return [
            (b"", block[6:]) if block.startswith(b"data: ") and b"\n" not in block else _parse(block)
            for block in blocks
            if block.strip(b"\n")
        ]

    def _with_plain_line_ends(self, data: bytes) -> bytes:
        if not data:
            return data
        split_pair = self._after_carriage_return and data.startswith(b"\n")
        self._after_carriage_return = data.endswith(b"\r")
        data = data[1:] if split_pair else data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _parse(block: bytes) -> Frame:
    head, data = [], []
    for line in filter(None, block.removeprefix(_BOM).split(b"\n")):
        name, _, value = line.partition(b":")
        if name == b"data":
            data.append(value.removeprefix(b" "))
        else:
            head.append(line + b"\n")
    return b"".join(head), b"\n".join(data) if data else None
