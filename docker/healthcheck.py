"""The images' health check: succeeds while the server in this container is ready to speak."""

import http.client
import os
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(os.environ.get("VOXPOOL_PORT") or 8000), timeout=4)
try:
    connection.request("GET", "/ready")
    response = connection.getresponse()
except OSError as error:
    sys.exit(f"No answer: {error}")
print(response.read().decode())
sys.exit(response.status != 200)
