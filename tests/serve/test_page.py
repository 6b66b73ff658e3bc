"""The page at / in a real browser."""

import shutil

import pytest
from tiny_llama import CALLING, serving

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
playwright = pytest.importorskip("playwright.sync_api", reason="needs the package playwright")
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize("key", [[], ["--api-key", "key"]])
def test_the_page_chats_shows_the_speed_and_keeps_the_models_text_as_text(
    tmp_path, own_arguments, key
):
    tokenizer = tmp_path / "tokenizer.json"
    text = tokenizer.read_text()
    start = text.index("<tool_call>")
    tokenizer.write_text(
        text[:start] + MARKUP + text[text.index("</tool_call>") + len("</tool_call>") :]
    )
    settings = f'{{"sequence_bias": [[[{CALLING}], 100.0]], "max_new_tokens": 30}}'
    (tmp_path / "generation_config.json").write_text(settings)
    with serving([*own_arguments, *key]) as server, playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request))
        page.goto(server.url)
        if key:
            page.get_by_label("API key").fill("key")
            page.keyboard.press("Enter")
        playwright.expect(page.get_by_role("option")).to_have_count(1)

        def say(message):
            page.get_by_label("Message").fill(message)
            page.keyboard.press("Enter")

        say("<b>Hi</b>")
        playwright.expect(page.locator(".speed")).to_contain_text("30 tokens")
        playwright.expect(page.locator(".speed")).to_contain_text("first after")
        assert page.locator(".content").text_content() == 30 * MARKUP
        assert page.locator("main img, main b").count() == 0
        playwright.expect(page.get_by_role("button", name="Send")).to_be_visible()

        say(200 * "a")
        playwright.expect(page.get_by_role("alert")).to_contain_text("tokens")
        assert [each["role"] for each in asked[-1].post_data_json["messages"]] == [
            "user",
            "assistant",
            "user",
        ]
        assert page.get_by_label("Message").input_value() == 200 * "a"
        assert all(request.url.startswith(server.url) for request in asked)
