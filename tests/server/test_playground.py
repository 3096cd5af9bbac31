import os
import shutil
import subprocess
import sys

import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from tests.support.listening import SENTENCES, SPEECH, speaker
from tests.support.live_server import wait_until
from tests.support.playback import play

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    f"--use-file-for-fake-audio-capture={SPEECH / 'woman.wav'}",
]
COUNT_PLAYED_SECONDS = """
window.playedSeconds = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  this.addEventListener("ended", () => (window.playedSeconds += this.buffer.duration));
  start.call(this, when);
};
"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, server):
    with browser.new_context(permissions=["microphone", "clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.add_init_script(COUNT_PLAYED_SECONDS)
        page.goto(server.url)
        page.get_by_label("API key").fill(server.key)
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#server")).to_contain_text("demo · 24 kHz")
        page.locator("#text").fill("The train is late.")
        page.get_by_label("Seed").fill("4")
        yield page
    assert errors == []
    assert [url for url in urls if not url.removeprefix("blob:").startswith((server.url, "data:"))] == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def speak_and_download(page):
    press(page, "Speak")
    expect(page.locator("#state")).to_have_text("Done. Seed 4.")
    with page.expect_download() as download:
        press(page, "Download")
    return soundfile.read(download.value.path(), dtype="float32")


def test_speech_is_played_in_full_and_downloads_as_the_server_sent_it(page, server):
    audio, rate = speak_and_download(page)
    request = {"input": "The train is late.", "seed": 4, "response_format": "wav"}
    assert audio == pytest.approx(play(server.http.post("/v1/audio/speech", json=request).content, "wav")[0], abs=1e-3)
    expect(page.locator("#first-audio")).to_contain_text("ms")
    expect(page.locator("#stop")).to_be_disabled()
    assert page.evaluate("playedSeconds") == pytest.approx(len(audio) / rate)


def test_speech_plays_while_it_streams_and_stop_ends_the_work(page, server):
    page.locator("#text").fill(" ".join(SENTENCES))
    press(page, "Speak")
    wait_until(lambda: page.evaluate("playedSeconds") > 0)
    expect(page.locator("#state")).to_have_text("Streaming…")
    press(page, "Stop")
    expect(page.locator("#state")).to_have_text("Stopped.")
    wait_until(server.is_idle, 5)


def test_an_uploaded_clip_is_spoken_with_and_saved(page, server):
    page.locator("#file").set_input_files(SPEECH / "man.wav")
    assert speaker(*speak_and_download(page)) == "man"
    page.get_by_label("Keep it as").fill("uploaded")
    press(page, "Save voice")
    expect(page.locator("#voice")).to_have_value("uploaded")
    assert server.http.delete("/v1/audio/voices/uploaded").is_success


def test_a_recording_is_spoken_with(page):
    press(page, "Record")
    expect(page.locator("#record")).to_have_text("Finish")
    page.wait_for_timeout(2500)
    press(page, "Finish")
    expect(page.locator("#clip")).to_be_visible()
    assert speaker(*speak_and_download(page)) == "woman"


@pytest.mark.parametrize(("language", "with_clip"), [("curl", False), ("curl", True), ("Python", True)])
def test_the_copied_code_runs_whatever_the_text_holds(page, server, tmp_path, language, with_clip):
    page.locator("#text").fill("It's \"late\" $(touch planted) '; touch planted; ' <i>now</i>\\")
    if with_clip:
        page.locator("#file").set_input_files(shutil.copy(SPEECH / "man.wav", tmp_path / "man's clip.wav"))
    page.get_by_role("radio", name=language).check()
    press(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    command = ["sh" if language == "curl" else sys.executable, "-c", page.evaluate("navigator.clipboard.readText()")]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"VOXPOOL_API_KEY": server.key, "no_proxy": "*"}, check=True)
    heard, rate = play((tmp_path / "speech.mp3").read_bytes(), "mp3")
    assert len(heard) > rate
    assert not with_clip or speaker(heard, rate) == "man"
    assert not (tmp_path / "planted").exists() and page.locator("i").count() == 0


def test_a_refusal_is_shown_and_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.locator("#file").set_input_files(SPEECH / "man.txt")
    press(page, "Speak")
    expect(page.get_by_role("alert")).to_contain_text("supported format")
    assert page.evaluate("document.documentElement.scrollWidth") == 340
