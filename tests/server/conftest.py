import pytest

from tests.support.fake import SERVE_FAKE, serving_fake
from tests.support.live_server import REPEATABLE, serving

LOW_LIMITS = {"max_body_bytes": 1 << 20, "max_text_chars": 4000, "max_audio_seconds": 10}


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    """The fake backend behind an API key, with the default limits but for that of time."""
    folder = tmp_path_factory.mktemp("fake")
    (folder / "adapters").mkdir()
    with serving_fake(folder, key="test-key", lora_dir=folder / "adapters", client_timeout=600) as server:
        yield server


@pytest.fixture(scope="session")
def small_fake(tmp_path_factory):
    """The fake backend with low limits on size, and no key."""
    folder = tmp_path_factory.mktemp("small_fake")
    with serving_fake(folder, allow_origins="https://friend.example", client_timeout=600, **LOW_LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def impatient_fake(tmp_path_factory):
    """The fake backend with no key, which waits 3 s for a client. It is only for tests of that limit."""
    with serving_fake(tmp_path_factory.mktemp("impatient_fake"), client_timeout=3) as server:
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The demo model on one CPU worker behind an API key, with the default limits but for those of time."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "adapters").mkdir()
    flags = ["--model", "demo", "--devices", "cpu", "--lora-dir", folder / "adapters"]
    flags += ["--client-timeout", 600, "--worker-timeout", 600, REPEATABLE]
    with serving(folder, *flags, key="test-key") as server:
        yield server


@pytest.fixture(scope="session")
def small_server(tmp_path_factory):
    """The demo model on one worker with four slots and two flow steps, with low limits on size and no key."""
    flags = ["--model", "demo", "--devices", "cpu", "--max-num-seqs", 4, "--inference-timesteps", 2]
    flags += ["--client-timeout", 600, "--worker-timeout", 600]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in LOW_LIMITS.items()]
    with serving(tmp_path_factory.mktemp("small_server"), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def fake_process(tmp_path_factory):
    """`voxpool serve` on the fake backend behind an API key, for tests that measure its process."""
    with serving(tmp_path_factory.mktemp("process"), "--client-timeout", 600, key="k", command=SERVE_FAKE) as server:
        yield server
