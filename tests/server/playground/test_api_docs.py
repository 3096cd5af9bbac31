"""The page of the API's docs, also behind a proxy."""

import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import DESKTOP, connected, press, proxying, speak_and_download, voices
from tests.support.listening import SPEECH


def open_docs(page, key):
    page.get_by_role("link", name="API docs").click()
    page.locator(".auth-wrapper .authorize").click()
    page.locator(".auth-container input").fill(key)
    page.locator(".auth-container .authorize").click()
    page.locator(".auth-container .btn-done").click()


def try_speech_in_docs(page):
    page.get_by_text("Create Speech", exact=True).click()
    press(page, "Try it out")
    press(page, "Execute")
    player = page.locator(".live-responses-table audio")
    expect(player).to_have_js_property("readyState", 4)  # It has enough to play.
    assert player.evaluate("async (audio) => { await audio.play(); return audio.duration; }") > 0.5
    page.get_by_text("Create Speech", exact=True).click()


@pytest.mark.thorough
def test_the_api_docs_play_speech_and_save_a_voice_and_the_key_outlasts_them(browser, fake):
    with connected(browser, fake, DESKTOP) as page:
        open_docs(page, fake.key)
        try_speech_in_docs(page)
        page.get_by_text("Save Voice", exact=True).click()
        press(page, "Try it out")
        name = page.locator('[data-property-name="name"] input[type="text"]')
        expect(name).to_have_value("")
        name.fill("from the docs")
        page.locator('[data-property-name="audio_sample"] input[type="file"]').set_input_files(SPEECH / "man.wav")
        with page.expect_response("**/v1/audio/voices") as saving:
            press(page, "Execute")
        assert saving.value.status == 200

        with page.expect_response("**/v1/audio/voices") as listing:
            page.go_back()
        expect(page.locator("#speak")).to_be_enabled()
        assert "from the docs" in voices(page, "Saved")
        assert listing.value.headers["cache-control"] == "no-store"
    assert fake.http.delete("/v1/audio/voices/from the docs").is_success


@pytest.mark.thorough
@pytest.mark.parametrize("proxy", [{"prefix": "/speech"}, {"host": "127.0.0.1"}], ids=["a sub-path", "no port in Host"])
def test_the_playground_and_the_docs_work_behind_a_proxy(browser, fake, proxy):
    with proxying(fake, **proxy) as url, connected(browser, fake, url=url) as page:
        page.get_by_label("Format").select_option("flac")
        assert len(speak_and_download(page)[0])
        open_docs(page, fake.key)
        try_speech_in_docs(page)
