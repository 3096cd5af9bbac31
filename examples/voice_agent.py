"""Have a running `voxpool serve` speak a reply while it is being written: python examples/voice_agent.py [HOST:PORT]"""

import asyncio
import json
import os
import sys
import wave
from collections.abc import AsyncIterator

from websockets.asyncio.client import ClientConnection, connect


async def language_model() -> AsyncIterator[str]:
    """Stands in for a stream of tokens."""
    for word in "Good morning. Your table is booked for eight.".split():
        await asyncio.sleep(0.05)
        yield f"{word} "


async def write(socket: ClientConnection) -> None:
    await socket.send(json.dumps({"type": "session.config", "voice": "nova", "sample_rate": 24_000}))
    async for piece in language_model():
        await socket.send(json.dumps({"type": "input.text", "text": piece}))
    await socket.send(json.dumps({"type": "input.done"}))  # when the listener interrupts, send input.cancel


async def listen(socket: ClientConnection) -> None:
    with wave.open("reply.wav", "wb") as speaker:
        speaker.setparams((1, 2, 24_000, 0, "NONE", ""))
        while True:
            message = await socket.recv()
            if isinstance(message, bytes):
                speaker.writeframes(message)
            elif (event := json.loads(message))["type"] == "audio.start":
                print("Saying:", event["sentence_text"])
            elif event["type"] == "error":
                raise RuntimeError(event["message"])
            elif event["type"] == "session.done":
                return


async def main(address: str = "127.0.0.1:8000") -> None:
    headers = {"Authorization": f"Bearer {os.environ.get('VOXPOOL_API_KEY') or 'unused'}"}
    async with connect(f"ws://{address}/v1/audio/speech/stream", additional_headers=headers) as socket:
        await asyncio.gather(write(socket), listen(socket))
    print("Wrote reply.wav")


asyncio.run(main(*sys.argv[1:2]))
