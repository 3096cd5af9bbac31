"""Speak many texts at once, which the engine batches by itself: python examples/batch.py [MODEL]"""

import asyncio
import sys

import numpy as np
import soundfile

from voxpool import AsyncVoxCPM

ANNOUNCEMENTS = ["The doors are closing.", "Please mind the step.", "This train ends here."]


async def save(engine: AsyncVoxCPM, number: int, text: str) -> None:
    chunks = [chunk async for chunk in engine.generate(text, seed=number)]
    info = await engine.get_model_info()
    soundfile.write(f"announcement-{number}.wav", np.concatenate(chunks), info["sample_rate"])
    print(f"Wrote announcement-{number}.wav")


async def main() -> None:
    async with AsyncVoxCPM(*sys.argv[1:2]) as engine:
        await asyncio.gather(*(save(engine, number, text) for number, text in enumerate(ANNOUNCEMENTS, 1)))


asyncio.run(main())
