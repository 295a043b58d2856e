"""The live page, in a real browser."""

import os
import shutil

import pytest

from tests.serve.process import serving
from tests.support import WAIT, optional, words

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
