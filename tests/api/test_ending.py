"""An asyncio program that ends while it still has open streams."""

import asyncio

import pytest

from tests.support.commands import fake  # noqa: F401
from voxpool import AsyncVoxCPM


@pytest.mark.parametrize("stops", [True, False])
@pytest.mark.usefixtures("fake")
def test_open_streams_end_without_an_error(tmp_path, stops):
    streams = []
    errors = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        engine = AsyncVoxCPM(devices=["cpu"], voices_dir=tmp_path)
        streams.extend(engine.generate("These words are never read to their end.") for _ in range(16))
        await asyncio.gather(*map(anext, streams))
        if stops:
            await engine.stop()

    asyncio.run(main())
    assert not errors
