import subprocess
import sys

import pytest

from tests.support.playback import play


def test_the_documented_examples_speak(fake):
    schemas = fake.http.get("/openapi.json").json()["components"]["schemas"]
    for path, schema in (("/generate", "GenerateRequest"), ("/v1/audio/speech", "CreateSpeechRequest")):
        [example] = schemas[schema]["examples"]
        heard, rate = play(fake.http.post(path, json=example).raise_for_status().content, "mp3")
        assert len(heard) > rate


THOROUGH = [pytest.mark.slow, pytest.mark.timeout(3600)]  # hundreds of its requests are valid, and are spoken


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("phases", "examples"), [("fuzzing", 5), pytest.param("examples,coverage,fuzzing", 40, marks=THOROUGH)]
)
def test_schemathesis_draws_no_server_error(small_fake, tmp_path, phases, examples):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{small_fake.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error,response_schema_conformance", "--request-timeout", "120"]
    command += ["--phases", phases, "--max-examples", str(examples), "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-3000:])
    assert result.returncode == 0, result.stderr
    assert small_fake.metric("http_requests_total", route="/generate") >= examples
    assert small_fake.metric("exceptions_total") == 0
