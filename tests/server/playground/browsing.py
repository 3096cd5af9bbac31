"""What the tests of the pages do in a browser."""

import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import soundfile
from playwright.sync_api import expect

from tests.support.live_server import wait_until
from tests.support.processes import PATIENCE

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
PHONE = {"width": 390, "height": 720}
DESKTOP = {"width": 1280, "height": 800}

expect.set_options(timeout=1000 * PATIENCE)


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


def hold(page, pattern, method="POST"):
    """Returns the list in which such requests wait to be continued."""
    held = []
    page.route(pattern, lambda route: held.append(route) if route.request.method == method else route.continue_())
    return held


def next_held(page, held):
    wait_until(lambda: page.evaluate("0") or held)  # Playwright handles its events only during a call.
    return held.pop()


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
