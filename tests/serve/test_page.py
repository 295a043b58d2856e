"""The live page, in a real browser."""

import os
import re
import shutil
import signal

import pytest

from llamaprefix.serve.ops import activity
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.serve.scripted import routes
from tests.support import WAIT, optional, system, user, words

HOSTILE = "<img src=x onerror='document.title=1'><script>document.title=1</script>"


@pytest.fixture
def page():
    playwright = optional("playwright.sync_api")
    if not (shutil.which("chromium") or os.environ.get("LLAMAPREFIX_ALL")):
        pytest.skip("this test needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page()
        browser.close()


@pytest.mark.sweep
def test_the_page_follows_the_cache_and_shows_a_key_only_its_own(page):
    expect = optional("playwright.sync_api").expect
    expect.set_options(timeout=1000 * WAIT)
    with serving("--api-key", "red", "--api-key", "blue") as server:
        server.send("/cache/pin", {"prompt": HOSTILE, "cache_salt": HOSTILE}, "red")
        server.send("/cache/warm", {"prompt": "blue's secret"}, "blue")
        page.goto(f"{server.url}/cache")
        expect(page.get_by_role("status")).to_contain_text("Enter your API key")
        page.get_by_label("API key").fill("red")
        picture = page.locator("#picture")
        expect(picture).to_contain_text("pinned")
        expect(picture).to_contain_text("Conversations: 1.")
        server.send("/v1/completions", {"prompt": "mine " + words(1, 50)}, "red")
        expect(picture).to_contain_text("Conversations: 2.")
        expect(picture).not_to_contain_text("mine")
        page.get_by_label("Show prompt text").check()
        expect(picture).to_contain_text("mine")
        expect(picture.locator(".text", has_text="<img src=x")).to_have_count(1)
        expect(picture).not_to_contain_text("secret")
        assert (picture.locator("img, script").count(), page.title()) == (0, "llamaprefix cache")


def test_the_same_picture_comes_as_text_but_only_to_localhost_without_a_key():
    with serving() as server:
        server.send("/cache/warm", {"prompt": "Hello"})
        assert "└─ 0 to 5" in server.send("/cache/picture")[1]
        assert "'Hello'" in server.send("/cache/picture?text=true")[1]
        assert server.send("/cache/picture", headers={"Host": "example.test"})[0] == 403


@pytest.mark.sweep
def test_the_operator_sees_it_all_at_a_glance_on_a_narrow_screen(page, tmp_path):
    expect = optional("playwright.sync_api").expect
    expect.set_options(timeout=1000 * WAIT)
    keys = "--api-key", "red", "--api-key", "blue", "--metrics-key", "boss"
    with serving(*keys, "--ram", "2MB", "--directory", tmp_path) as server:
        for n in range(60):
            rules = f"{n}:00. " * (n % 2) + words(0, 200)
            body = {"messages": [system(rules), user(words(n, 60))], "max_tokens": 1}
            server.send("/v1/chat/completions", body | {"cache_salt": "ann"}, "red")
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(f"{server.url}/cache")
        page.get_by_label("Show prompt text").check()
        page.get_by_label("API key").fill("boss")
        rate = server.metric("cache_cached_tokens_total", "boss")
        rate /= rate + server.metric("cache_decoded_tokens_total", "boss")
        expect(page.locator("#recent")).to_contain_text(f"{rate:.0%} hit rate")
        expect(page.locator("#tiers")).to_contain_text(re.compile(r"of 2\.0 MB.*of 21\.5 GB", re.S))
        expect(page.locator("#tiers")).to_contain_text(re.compile(r"0 waiting. [1-9]\d* evictions"))
        expect(page.locator("#causes li").first).to_contain_text("such as a clock")
        expect(page.locator("#picture")).not_to_contain_text(re.compile(r"ann|:00\."))

        page.get_by_label("API key").fill("red")
        expect(page.locator("#picture")).to_contain_text(":00.")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("#tiers").count() == 0
        page.get_by_label("API key").fill("blue")
        expect(page.locator("#recent")).to_contain_text("over 0 requests")


@pytest.mark.sweep
def test_the_page_says_when_the_key_is_wrong_or_the_server_hangs(page):
    expect = optional("playwright.sync_api").expect
    expect.set_options(timeout=1000 * WAIT)
    with serving("--api-key", "red") as server:
        server.send("/cache/warm", {"prompt": "My secret"}, "red")
        page.goto(f"{server.url}/cache")
        status, secret = page.get_by_role("status"), page.get_by_text("My secret")
        page.get_by_label("Show prompt text").check()
        for wrong in ("green", "ключ"):
            page.get_by_label("API key").fill(wrong)
            expect(status).to_contain_text("does not know this key")
            page.get_by_label("API key").fill("red")
            expect(secret).to_be_visible()
        server.process.send_signal(signal.SIGSTOP)
        try:
            page.get_by_label("Show prompt text").uncheck()
            assert not secret.is_visible()
            expect(status).to_contain_text("has not answered")
            expect(page.locator("#overview")).to_be_empty()
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#picture")).to_contain_text("Conversations: 1.")
        expect(status).to_be_empty()


def test_a_sample_of_the_misses_is_called_one(monkeypatch):
    monkeypatch.setattr(activity, "_MOST_CREDIT", 0.002)
    with routes(tiny_model()) as server:
        for n in range(40):
            server.chat([system(f"{n}:00. {words(0, 200)}")], max_tokens=1)
        said = re.search(r"a sample: (\d+) of the 40 ", server.http.get("/cache/overview").text)
        assert 0 < int(said[1]) < 40


@pytest.mark.sweep
def test_a_selection_outlasts_traffic_and_the_page_works_under_a_sub_path(page):
    expect = optional("playwright.sync_api").expect
    expect.set_options(timeout=1000 * WAIT)
    with serving("--api-key", "red") as server:

        def send(minute):
            body = {"messages": [system(f"{minute}:00. {words(0, 200)}")], "max_tokens": 1}
            server.send("/v1/chat/completions", body, "red")

        def proxy(route):
            url = route.request.url.replace("/under/", "/")
            route.fulfill(response=route.fetch(url=url))

        send(1), send(2)
        page.route("**/*", lambda route: proxy(route) if "/under/" in route.request.url else None)
        page.goto(f"{server.url}/under/cache")
        page.get_by_label("API key").fill("red")
        page.locator("#causes li").select_text()
        send(3)
        for _ in range(2):
            with page.expect_response("**/overview*"):
                pass
        assert "such as a clock" in page.evaluate("getSelection().toString()")
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("#recent")).to_contain_text("over 3 requests")
        assert "<title>llamaprefix cache" in server.send("/cache/")[1]
