import io
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import httpx
import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from tests.support.fake import serving_fake
from tests.support.listening import SENTENCES, SPEECH, speaker
from tests.support.live_server import wait_until
from tests.support.playback import play
from tests.support.processes import PATIENCE

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--deny-permission-prompts",
    "--use-fake-device-for-media-stream",
    f"--use-file-for-fake-audio-capture={SPEECH / 'woman.wav'}",
]
WATCH_THE_AUDIO = """
window.playedSeconds = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  this.addEventListener("ended", () => (window.playedSeconds += this.buffer.duration));
  start.call(this, when);
};
window.microphones = [];
const open = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (constraints) {
  const stream = await open.call(this, constraints);
  window.microphones.push(...stream.getTracks());
  return stream;
};
"""
WATCH_THE_WORDS = """() => {
  window.marked = [];
  const note = (changes) => marked.push(...changes.filter((one) => !one.oldValue).map((one) => one.target.textContent));
  const watched = { subtree: true, attributeFilter: ["aria-current"], attributeOldValue: true };
  new MutationObserver(note).observe(document.getElementById("words"), watched);
}"""

FIND_OVERFLOW = """() => [...document.querySelectorAll("body *")]
  .filter((one) => one.checkVisibility() && !one.closest("pre, select"))
  .filter((one) => {
    const box = one.parentElement.closest(".card, fieldset, body");
    return one.getBoundingClientRect().right > box.getBoundingClientRect().right;
  })
  .map((one) => one.id || one.outerHTML.slice(0, 60))"""
PHONE = {"width": 390, "height": 720}
DESKTOP = {"width": 1280, "height": 800}

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@contextmanager
def opened(browser, url, size=PHONE):
    """A page, which must raise no error and ask nothing of any other host."""
    with browser.new_context(viewport=size, permissions=["microphone", "clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.add_init_script(WATCH_THE_AUDIO)
        page.goto(url)
        page.locator("#text").fill("The train is late.")
        page.get_by_label("Seed").fill("4")
        yield page
    assert errors == []
    assert [each for each in urls if not each.startswith((url, "blob:", "data:"))] == []


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


@contextmanager
def connected(browser, server, size=PHONE, url=None):
    with opened(browser, url or server.url, size) as page:
        give_key(page, server.key)
        expect(page.locator("#server")).to_contain_text("demo · 24 kHz")
        yield page


@pytest.fixture
def page(browser, fake):
    """On a phone, with the fake backend."""
    with connected(browser, fake) as page:
        yield page


@pytest.fixture
def real_page(browser, server):
    """On a desktop, with the demo model."""
    with connected(browser, server, DESKTOP) as page:
        yield page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def speak(page):
    with page.expect_request("**/v1/audio/speech"):
        press(page, "Speak")
    expect(page.locator("#state")).to_have_text("Done. Seed 4.")


def download(page):
    with page.expect_download() as downloading:
        press(page, "Download")
    return downloading.value.path().read_bytes()


def speak_and_download(page):
    speak(page)
    return soundfile.read(io.BytesIO(download(page)), dtype="float32")


def upload(page, path):
    with page.expect_response("**/playground/clips/check"):
        page.locator("#file").set_input_files(path)
    expect(page.locator("#upload")).to_have_text("Upload")


def voices(page, group):
    return page.locator(f'#voice optgroup[label="{group}"] option').all_inner_texts()


def saved_voices(server):
    return [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"] if not voice["builtin"]]


def hold(page, pattern, method="POST"):
    """Returns the list in which such requests wait to be continued."""
    held = []
    page.route(pattern, lambda route: held.append(route) if route.request.method == method else route.continue_())
    return held


def next_held(page, held):
    wait_until(lambda: page.evaluate("0") or held)  # Playwright handles its events only during a call.
    return held.pop()


def test_speech_is_played_in_full_and_downloads_as_the_server_sent_it(page, fake):
    page.evaluate(WATCH_THE_WORDS)
    page.get_by_label("Language").select_option(label="German")
    audio, rate = speak_and_download(page)
    request = {"input": "The train is late.", "seed": 4, "response_format": "wav", "language": "de"}
    assert np.array_equal(audio, play(fake.http.post("/v1/audio/speech", json=request).content, "wav")[0])
    expect(page.locator("#snippet")).to_contain_text('"language": "de"')
    expect(page.locator("#first-audio")).to_contain_text("ms")
    expect(page.locator("#stop")).to_be_disabled()
    assert page.evaluate("playedSeconds") == pytest.approx(len(audio) / rate)
    words, marked = ["The", "train", "is", "late."], page.evaluate("marked")
    assert page.locator("#words span").all_inner_texts() == words
    assert marked and marked == sorted(marked, key=words.index)  # a busy machine may skip a word, or pause in one
    expect(page.locator("#words [aria-current]")).to_have_count(0)


@pytest.mark.thorough
def test_speech_plays_while_it_streams_and_stop_ends_the_work(real_page, server):
    page = real_page
    page.locator("#text").fill(" ".join(SENTENCES))
    press(page, "Speak")
    wait_until(lambda: page.evaluate("playedSeconds") > 0)
    expect(page.locator("#state")).to_have_text("Streaming…")
    press(page, "Stop")
    expect(page.locator("#state")).to_have_text("Stopped.")
    wait_until(server.is_idle)


def test_a_download_in_any_format_is_the_take_that_was_heard_and_is_labelled(page, fake):
    heard, _ = speak_and_download(page)
    page.locator("#text").fill("Other words.")
    num_spoken = len(fake.backend.requests)
    files = {"wav": download(page)}
    page.get_by_label("Format").select_option("mp3")
    files["mp3"] = download(page)

    page.get_by_label("Format").select_option("flac")
    held = hold(page, "**/playground/encode/*")
    with page.expect_download() as downloading:
        press(page, "Download")
        expect(page.locator("#download")).to_have_text("Converting…")
        page.keyboard.press("Enter")
        next_held(page, held).continue_()
    files["flac"] = downloading.value.path().read_bytes()
    expect(page.locator("#download")).to_have_text("Download")

    assert not held and len(fake.backend.requests) == num_spoken
    assert np.array_equal(play(files["flac"], "flac")[0], heard)
    assert np.corrcoef(play(files["mp3"], "mp3")[0], heard)[0, 1] > 0.99
    for data in files.values():
        with av.open(io.BytesIO(data)) as file:
            assert "demo" in file.metadata["comment"] and json.loads(file.metadata["AIGC"])["Label"] == "1"


@pytest.mark.parametrize("path", ["/playground/encode/mp3?sample_rate=24000", "/playground/clips/check"])
def test_the_playgrounds_own_routes_need_a_key_and_refuse_nonsense(fake, path):
    assert fake.http.post(path, files={"audio_sample": b"abcd"}, headers={"Authorization": ""}).status_code == 401
    assert fake.http.post(path, files={"audio_sample": b"abc"}).status_code == 400


def test_speech_that_is_too_short_for_its_words_is_a_warning(page, fake, monkeypatch):
    speak(page)
    monkeypatch.setattr(fake.backend, "pace", 0.1)
    page.locator("#text").fill(SENTENCES[0])
    press(page, "Speak")
    warning = page.get_by_role("alert")
    expect(warning).to_contain_text(f"“{SENTENCES[0]}”: it is too short for its words")
    expect(warning).to_be_in_viewport()
    expect(page.locator("#state")).to_have_text("In doubt. Seed 4.")
    download(page)
    expect(warning).to_be_visible()


def test_an_uploaded_clip_is_saved_by_enter_and_replaced_only_on_request(page, fake):
    def saved_speech():
        request = {"input": "The train is late.", "voice": "uploaded", "seed": 4, "response_format": "wav"}
        return play(fake.http.post("/v1/audio/speech", json=request).content, "wav")[0]

    message, name = page.locator("#voice-message"), page.get_by_label("Keep it as")
    upload(page, SPEECH / "man.wav")
    name.fill(" ")
    name.press("Enter")
    expect(message).to_have_text("Give the voice a name.")
    name.fill("uploaded")
    name.press("Enter")
    expect(message).to_contain_text("Saved the voice “uploaded”.")
    expect(page.locator("#state")).to_have_text("Press Speak to listen.")
    man = saved_speech()

    upload(page, SPEECH / "woman.wav")
    woman, _ = speak_and_download(page)
    assert not np.array_equal(woman, man)
    name.fill("uploaded")
    for answer, outcome, expected in (("dismiss", "Not saved", man), ("accept", "Saved the voice", woman)):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        press(page, "Save voice")
        expect(message).to_contain_text(outcome)
        assert np.array_equal(saved_speech(), expected)
    assert fake.http.delete("/v1/audio/voices/uploaded").is_success


@pytest.mark.thorough
def test_a_described_voice_is_saved_as_it_was_heard(real_page):
    page = real_page
    page.set_viewport_size(PHONE)
    press(page, "Describe")
    page.get_by_label("Description").fill("a man")
    preview, rate = speak_and_download(page)
    assert speaker(preview, rate) == "man"
    page.get_by_label("Keep it as").fill("described")
    press(page, "Save voice")
    expect(page.locator("#voice")).to_have_value("described")
    assert np.array_equal(speak_and_download(page)[0], preview)
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.locator("#voice-message")).to_have_text("Deleted the voice “described”.")


def test_a_draft_that_is_discarded_while_it_is_saved_is_gone_and_the_next_one_stays(page, fake):
    upload(page, SPEECH / "man.wav")
    page.get_by_label("Keep it as").fill("regretted")
    held = hold(page, "**/v1/audio/voices")
    press(page, "Save voice")
    saving = next_held(page, held)
    expect(page.locator("#save")).to_have_text("Saving…")
    press(page, "Discard")
    press(page, "Describe")
    page.get_by_label("Description").fill("a woman")
    page.get_by_label("Keep it as").fill("next")
    saving.continue_()
    expect(page.locator("#voice-message")).to_have_text("Discarded. The voice was not saved.")
    assert "regretted" not in saved_voices(fake) + voices(page, "Saved")
    expect(page.get_by_label("Description")).to_have_value("a woman")
    expect(page.get_by_label("Keep it as")).to_have_value("next")


def test_the_keyboard_keeps_its_place_after_each_button_that_goes_away(page, fake):
    def activate(selector):
        page.locator(selector).press("Enter")

    expect(page.locator("#text")).to_be_focused()  # after the key
    expect(page.locator("#delete")).to_be_hidden()
    activate("#describe")
    activate("#discard")
    expect(page.locator("#voice")).to_be_focused()
    activate("#describe")
    page.keyboard.type("a man")
    page.get_by_label("Keep it as").fill("typed")
    activate("#save")
    expect(page.locator("#voice")).to_be_focused()
    assert "typed" in voices(page, "Saved") and "alloy" in voices(page, "Built in")
    page.once("dialog", lambda dialog: dialog.accept())
    activate("#delete")
    expect(page.locator("#voice")).to_be_focused()
    assert "typed" not in voices(page, "Saved")
    with fake.workers_frozen():
        activate("#speak")
        activate("#stop")
        expect(page.locator("#speak")).to_be_focused()


def run_copied_code(page, server, folder, client):
    page.get_by_role("radio", name=client).check()
    press(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    environment = os.environ | {"VOXPOOL_API_KEY": server.key, "no_proxy": "*"}
    command = ["sh" if client == "curl" else sys.executable]
    subprocess.run(command, input=code.encode(), cwd=folder, env=environment, check=True)
    return play((folder / "speech.wav").read_bytes(), "wav")[0]


@pytest.mark.thorough
def test_a_recording_begun_with_a_double_click_frees_the_microphone_and_is_in_the_copied_code(page, fake, tmp_path):
    without_clip, _ = speak_and_download(page)
    page.locator("#record").dblclick()
    expect(page.locator("#record")).to_have_text("Finish")
    page.wait_for_timeout(2500)
    press(page, "Finish")
    expect(page.locator("#clip")).to_be_visible()
    assert page.evaluate("microphones.map((track) => track.readyState)") == ["ended"]
    heard, _ = speak_and_download(page)
    assert not np.array_equal(heard, without_clip)
    for client in ("curl", "Python"):
        assert np.array_equal(run_copied_code(page, fake, tmp_path, client), heard)


@pytest.mark.thorough
@pytest.mark.parametrize(("client", "with_clip"), [("curl", False), ("curl", True), ("Python", True)])
def test_the_copied_code_runs_whatever_the_text_holds(page, fake, tmp_path, client, with_clip):
    page.locator("#text").fill("It's \"late\" $(touch planted) '; touch planted; ' <i>now</i>\\")
    if with_clip:
        upload(page, shutil.copy(SPEECH / "man.wav", tmp_path / "man's clip.wav"))
    heard, _ = speak_and_download(page)
    assert np.array_equal(run_copied_code(page, fake, tmp_path, client), heard)
    assert not (tmp_path / "planted").exists() and page.locator("i").count() == 0


def test_refusals_come_at_once_in_plain_words_and_fit_the_smallest_phone(browser, small_fake, tmp_path):
    def expect_refusal(words):
        message = page.locator("#voice-message")
        expect(message).to_contain_text(words)
        expect(message).to_be_in_viewport()
        assert page.evaluate(FIND_OVERFLOW) == []

    (tmp_path / "long.wav").write_bytes(bytes(3_000_000))
    with opened(browser, small_fake.url, {"width": 320, "height": 568}) as page:
        page.locator("#text").fill("W" * 60)
        speak(page)
        page.locator("#file").set_input_files(SPEECH / "man.txt")
        expect_refusal("supported format")
        page.locator("#file").set_input_files(tmp_path / "long.wav")
        expect_refusal("too large for this server")
        expect(page.locator("#draft")).to_be_hidden()
        upload(page, SPEECH / "man.wav")
        page.get_by_label("Keep it as").fill("Dr.")
        press(page, "Save voice")
        expect_refusal("do not end with a dot")
        page.context.clear_permissions()
        press(page, "Record")
        expect_refusal("may not use the microphone")


def test_a_server_without_a_key_says_why_it_takes_no_voice_through_a_proxy(browser, small_fake):
    with proxying(small_fake, prefix="/speech") as url, opened(browser, url) as page:
        upload(page, SPEECH / "man.wav")
        speak(page)
        page.get_by_label("Keep it as").fill("stranger")
        press(page, "Save voice")
        expect(page.get_by_role("alert")).to_contain_text("--allow-anonymous-changes")
        expect(page.locator("#clip")).to_be_visible()


@pytest.mark.thorough
def test_why_speak_is_grey_is_beside_it_and_the_page_recovers(browser, tmp_path):
    def expect_reason(words):
        expect(reason).to_contain_text(words)
        expect(page.locator("#speak")).to_be_disabled()
        page.locator("#speak").evaluate("(button) => button.scrollIntoView()")
        expect(reason).to_be_in_viewport(ratio=1)
        expect(page.locator("#server")).not_to_be_in_viewport()
        expect(page.locator("#server")).not_to_have_class("ready")

    with serving_fake(tmp_path, key="right") as server:
        server.service.is_loaded = False
        with opened(browser, server.url) as page:
            reason = page.locator("#unavailable")
            expect_reason("needs an API key")
            press(page, "Enter a key")
            page.keyboard.type("wrong\n")
            expect_reason("That key was refused")
            give_key(page, "right")
            expect_reason("loading")
            server.service.is_loaded = True
            expect(page.locator("#speak")).to_be_enabled()
            expect(reason).to_be_hidden()
            expect(page.locator("#key-form")).to_be_hidden()
            page.context.set_offline(True)
            expect_reason("cannot be reached")
            page.context.set_offline(False)
            speak(page)


@pytest.mark.thorough
def test_a_dropped_connection_and_a_server_that_hangs_are_named_as_such(browser, fake):
    with connected(browser, fake) as page:
        page.route("**/v1/audio/speech", lambda route: route.abort("connectionreset"))
        press(page, "Speak")
        expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost.")
        page.route("**/health", lambda route: route.abort("connectionrefused"))
        press(page, "Speak")
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached. Is it still running?")

        page.clock.install()
        held = hold(page, "**/ready", "GET")
        unanswered = next_held(page, held)
        page.clock.fast_forward(6000)
        expect(page.locator("#unavailable")).to_contain_text("The server does not answer.")
        expect(page.locator("#server")).not_to_have_class("ready")
        unanswered.abort()
        page.unroute_all(behavior="ignoreErrors")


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


@contextmanager
def proxying(server, prefix="", host=None):
    """A proxy on its own port, which takes a prefix off each path and may change the Host header, as nginx does."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            headers = httpx.Headers(self.headers.items())
            headers.update({"Host": host or headers["Host"], "X-Forwarded-Prefix": prefix})
            body = self.rfile.read(int(headers.get("Content-Length", 0)))
            url = server.url + self.path.removeprefix(prefix)
            answer = server.http.send(httpx.Request(self.command, url, headers=headers, content=body))
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}/"
        finally:
            proxy.shutdown()


@pytest.mark.thorough
@pytest.mark.parametrize("proxy", [{"prefix": "/speech"}, {"host": "127.0.0.1"}], ids=["a sub-path", "no port in Host"])
def test_the_playground_and_the_docs_work_behind_a_proxy(browser, fake, proxy):
    with proxying(fake, **proxy) as url, connected(browser, fake, url=url) as page:
        page.get_by_label("Format").select_option("flac")
        assert len(speak_and_download(page)[0])
        open_docs(page, fake.key)
        try_speech_in_docs(page)
