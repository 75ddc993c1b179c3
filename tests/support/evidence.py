"""Evidence to check against, and stand-ins for the search engines."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

SHIP = (
    "The Titanic was built in Belfast by Harland and Wolff. "
    "She sank in 1912 after striking an iceberg in the North Atlantic. "
    "Her captain was Edward Smith. About 1,500 people died."
)
WHEN = "When did the Titanic sink?"


@asynccontextmanager
async def search_engine(reply):
    """Yields its URL and the requests that it has had. `reply` is a JSON value, or a handler."""
    requests = []

    async def handle(request):
        requests.append(request)
        return await reply(request) if callable(reply) else web.json_response(reply)

    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/")), requests


def answering(status, text="", **headers):
    async def reply(request):
        return web.Response(
            status=status, text=text, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )

    return reply


def searxng_reply(*texts):
    results = [{"url": f"https://example.org/{n}", "title": "", "content": t} for n, t in enumerate(texts)]
    return {"query": "", "results": results, "answers": [], "infoboxes": [], "unresponsive_engines": []}


def pdf(*pages):
    """A PDF with one line of text on each page."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for n, text in enumerate(pages):
        drawing = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET"
        objects += [
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] "
            f"/Resources << /Font << /F1 3 0 R >> >> /Contents {5 + 2 * n} 0 R >>",
            f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        ]
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF"
    return f"{body}xref\n0 {size}\n{table}{trailer}".encode()
