"""Speaking and keeping voices in the playground."""

import io
import json

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import (
    PHONE,
    download,
    hold,
    next_held,
    opened,
    press,
    proxying,
    speak,
    speak_and_download,
    upload,
    voices,
)
from tests.support.listening import SENTENCES, SPEECH, speaker
from tests.support.live_server import wait_until
from tests.support.playback import play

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


def saved_voices(server):
    return [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"] if not voice["builtin"]]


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
