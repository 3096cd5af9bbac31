"""The code that the playground offers to copy makes the speech that was heard."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import press, speak_and_download, upload
from tests.support.listening import SPEECH
from tests.support.playback import play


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
