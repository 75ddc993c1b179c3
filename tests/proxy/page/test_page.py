"""The page in real Chromium."""

import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from comeagain.proxy import Settings
from support.backend import CUT, answering, chat, error, scripted_backend
from support.proxy import serving
from support.reports import MARKUP, FixedReprompter, FixedVerifier
from support.servers import installed

pytestmark = pytest.mark.server
expect.set_options(timeout=30_000)

DOUBTFUL = "😀 The tower was built by *Zorbin*."


@pytest.fixture(scope="module")
def scripted():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def browser(scripted):
    """Started after the backend, which cannot start or stop inside Playwright's event loop."""
    with sync_playwright() as playwright:
        quiet = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=installed("chromium"), args=quiet)


@pytest.fixture
def backend(scripted):
    scripted.reset()
    scripted.script = answering(DOUBTFUL)
    return scripted


@pytest.fixture
def proxy(backend):
    options = {"store": ":memory:", "store_text": True, "reprompt": "always", "evidence": "always"}
    settings = Settings(upstream=backend.url, threshold=0.3, **options)
    with serving(settings, reprompter=FixedReprompter(), verifier=FixedVerifier()) as proxy:
        yield proxy


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the content policy, or an outside request."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
    assert faults == []


def ask(page, question="Who built the tower?"):
    expect(page.get_by_label("Question")).to_be_focused()
    page.keyboard.type(question)
    page.keyboard.press("Enter")


def test_an_answer_streams_and_then_shows_its_verdict(page, proxy, backend):
    rest = threading.Event()
    backend.script = lambda body: [*(frames := chat(body, DOUBTFUL))[:4], rest, *frames[4:]]
    page.goto(proxy.url)
    ask(page)
    expect(page.locator(".said")).to_have_text("😀 The tower")
    rest.set()
    expect(page.locator("mark")).to_have_text(["Zorbin"])
    expect(page.locator(".gauge")).to_contain_text("flagged")
    expect(page.locator(".gauge")).to_contain_text("threshold 0.30")
    expect(page.locator(".heat")).to_have_text(["Who", "built"])
    expect(page.locator(".pause")).to_have_count(1)
    expect(page.locator(".list .refute")).to_be_visible()


def test_feedback_is_given_by_keyboard_and_shows_among_the_recent_verdicts(page, proxy):
    page.goto(proxy.url)
    ask(page)
    expect(page.get_by_role("meter")).to_be_visible()
    for key in ["Tab", "Tab", "Tab", "Tab", "Space"]:
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Wrong")).to_have_attribute("aria-pressed", "true")
    page.get_by_role("link", name="Recent").press("Enter")
    expect(page.locator(".verdict > summary")).to_contain_text("marked wrong")
    expect(page.locator(".figure")).to_have_text("100%")
    expect(page.locator(".chart .scored")).to_have_count(1)


def test_markup_from_anywhere_stays_text(page, proxy, backend):
    backend.script = answering(f"{DOUBTFUL} {MARKUP}")
    page.goto(proxy.url)
    ask(page, MARKUP)
    for part in (".said", ".sent", "blockquote"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    page.get_by_role("link", name="Recent").click()
    expect(page.locator(".topic")).to_have_text(MARKUP)
    assert page.locator("main :is(img, b, a)").count() == 0


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, proxy, backend):
    backend.script = answering(f"{DOUBTFUL} {'x' * 200}")
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(proxy.url)
    ask(page)
    expect(page.get_by_role("meter")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.get_by_role("link", name="Recent").click()
    page.locator(".verdict > summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 245, 242)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 21, 23)")


def test_failures_are_shown_and_stop_ends_the_generation(page, proxy, backend):
    page.goto(proxy.url)
    backend.script = lambda body: error(400, "The prompt is too long.")
    ask(page)
    expect(page.get_by_role("alert")).to_have_text("The prompt is too long.")
    backend.script = lambda body: [*chat(body, DOUBTFUL)[:3], CUT]
    ask(page, "")
    expect(page.get_by_role("alert")).to_contain_text("closed the connection")
    backend.script = lambda body: [*chat(body, DOUBTFUL)[:4], threading.Event()]
    backend.client_left.clear()
    ask(page, "")
    expect(page.locator(".said")).to_have_text("😀 The tower")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_contain_text("no verdict")
    assert backend.client_left.wait(30)


def test_it_asks_for_a_key_when_the_api_needs_one(page, backend):
    with serving(Settings(upstream=backend.url, store=":memory:", api_keys=["right"])) as proxy:
        page.goto(proxy.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        page.get_by_label("API key").fill("right")
        page.keyboard.press("Enter")
        ask(page)
        expect(page.get_by_role("meter")).to_be_visible()


def test_a_clients_verdicts_show_under_its_key_even_where_none_is_needed(page, proxy):
    proxy.sdk.chat.completions.create(model="any", messages=[{"role": "user", "content": "Who built it?"}])
    page.goto(f"{proxy.url}/#recent")
    expect(page.locator("#verdicts")).to_contain_text("Nothing under this key")
    page.get_by_role("button", name="Change key").click()
    page.get_by_label("API key").fill(proxy.sdk.api_key)
    page.keyboard.press("Enter")
    expect(page.locator(".topic")).to_have_text("Who built it?")


def test_it_can_be_turned_off(backend):
    with serving(Settings(upstream=backend.url, store="off", page=False)) as proxy:
        assert [proxy.get(path).status_code for path in ("/", "/page/main.js")] == [404, 404]
