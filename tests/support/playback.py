"""Decoding what the encoders wrote, as a player would."""

import io

import av
import numpy as np

RAW_FORMATS = {"pcm": "s16le", "mulaw": "mulaw"}


def _open(data, format, rate):
    if format in RAW_FORMATS:
        return av.open(io.BytesIO(data), format=RAW_FORMATS[format], options={"sample_rate": str(rate)})
    return av.open(io.BytesIO(data))


def play(data, format, rate=None):
    """Return the samples and their rate. `rate` is needed only by the formats that don't state one."""
    with _open(data, format, rate) as container:
        assert len(container.streams.audio[0].layout.channels) == 1
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return (samples / 32768 if samples.dtype == np.int16 else samples).astype(np.float32), frames[0].sample_rate
