"""Pipecat's and LiveKit's OpenAI plugins, with their defaults. docs/http.md has the command that installs them."""

import numpy as np
import pytest

from tests.support.listening import SENTENCES, word_error_rate

pytestmark = pytest.mark.slow


def assert_says_the_sentence(frames):
    """`frames` holds 16-bit samples and the rate that the framework takes them to have."""
    [rate] = {rate for _, rate in frames}
    audio = np.frombuffer(b"".join(data for data, _ in frames), "<i2").astype(np.float32) / 32768
    assert word_error_rate(SENTENCES[:1], [audio], rate) == 0


async def test_pipecat_speaks_through_the_service(server):
    pytest.importorskip("pipecat")
    from pipecat.frames.frames import TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai.tts import OpenAITTSService
    from pipecat.tests.utils import run_test

    service = OpenAITTSService(base_url=f"{server.url}/v1", api_key=server.key)
    frames, _ = await run_test(service, frames_to_send=[TTSSpeakFrame(SENTENCES[0])])
    assert_says_the_sentence([(f.audio, f.sample_rate) for f in frames if isinstance(f, TTSAudioRawFrame)])


async def test_livekit_speaks_through_the_service(server):
    plugin = pytest.importorskip("livekit.plugins.openai")
    speaker = plugin.TTS(base_url=f"{server.url}/v1", api_key=server.key)
    async with speaker.synthesize(SENTENCES[0]) as stream:
        frames = [(bytes(event.frame.data), event.frame.sample_rate) async for event in stream]
    await speaker.aclose()
    assert_says_the_sentence(frames)
