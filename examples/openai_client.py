"""Call a running `voxpool serve` with the `openai` package: python examples/openai_client.py [HOST:PORT]"""

import os
import sys

from openai import OpenAI

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000"
client = OpenAI(base_url=f"http://{address}/v1", api_key=os.environ.get("VOXPOOL_API_KEY") or "unused")

with client.audio.speech.with_streaming_response.create(model="any", voice="nova", input="It is ready.") as reply:
    reply.stream_to_file("order.mp3")
print("Wrote order.mp3")
