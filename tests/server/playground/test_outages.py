"""What the playground says while it cannot use its server."""

import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import connected, give_key, hold, next_held, opened, press, speak
from tests.support.fake import serving_fake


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
