import asyncio
import shutil
from urllib.parse import quote

import pytest

from tests.server import doors
from tests.support.fake import serving_fake, write_fake_adapter


def speak(server, **fields):
    return server.generate("Good morning.", seed=1, response_format="pcm", max_generate_length=4, **fields)


def register(server, name, path, **fields):
    return server.http.post("/loras", json={"name": name, "path": str(path), **fields})


def test_an_adapter_is_registered_heard_kept_as_a_voice_and_removed(server):
    from tests.support.checkpoints import write_adapter  # It imports torch.

    write_adapter(server.folder / "adapters" / "warm")
    assert register(server, "warm", "warm").json() == {"name": "warm"}
    assert server.http.get("/loras").json() == [{"name": "warm"}]
    assert server.http.get("/info").json()["lora"]["registered_names"] == ["warm"]
    adapted = speak(server, lora_name="warm").raise_for_status().content
    assert adapted != speak(server).content
    server.http.post("/v1/audio/voices", data={"name": "anna", "lora_name": "warm"}).raise_for_status()
    assert server.http.delete("/loras/warm").json() == {"name": "warm"}
    assert speak(server, voice="anna").content == adapted
    assert server.http.get("/loras").json() == []
    assert speak(server, lora_name="warm").status_code == server.http.delete("/loras/warm").status_code == 400
    server.http.delete("/v1/audio/voices/anna").raise_for_status()


def test_files_that_the_model_cannot_use_are_never_registered(server):
    write_fake_adapter(server.folder / "adapters" / "misshapen")
    assert register(server, "misshapen", "misshapen").status_code == 400
    assert server.http.get("/loras").json() == []


@pytest.mark.parametrize("name", ["team/anna", "ända ?#%", "../语音 100%"])
def test_any_name_that_was_registered_can_be_removed(fake, name):
    folder = write_fake_adapter(fake.folder / "adapters" / str(len(name)))
    register(fake, name, folder).raise_for_status()
    assert "already registered" in register(fake, name, folder).text
    assert fake.http.delete(f"/loras/{quote(name, safe='')}").json() == {"name": name}
    assert 'route="/loras/{name}"' in fake.http.get("/metrics").text
    assert name not in fake.backend.adapter_versions()


@pytest.fixture(scope="module")
def outside(fake):
    write_fake_adapter(fake.folder / "adapters-private")
    (fake.folder / "adapters" / "link").symlink_to(fake.folder / "adapters-private")
    return fake.folder / "adapters-private"


@pytest.mark.parametrize(
    "path", ["{}", "../adapters-private", "link", "missing", "a\0b", pytest.param("x" * 4000, id="long")]
)
def test_a_path_must_lead_to_something_inside_the_adapter_folder(fake, outside, path):
    response = register(fake, "stray", path.format(outside))
    assert response.status_code == 400
    assert "--lora-dir" in response.json()["detail"]


def test_a_server_without_lora_says_how_to_turn_it_on(small_fake):
    assert small_fake.http.get("/loras").json() == []
    response = register(small_fake, "a", ".")
    assert response.status_code == 400
    assert "NANOVLLM_LORA_ENABLED" in response.json()["detail"]


def test_an_adapter_of_unknown_strength_needs_its_alpha_and_keeps_it_through_a_restart(tmp_path):
    write_fake_adapter(tmp_path / "bare", with_config=False)
    with serving_fake(tmp_path, lora_dir=tmp_path) as server:
        assert "alpha" in register(server, "bare", "bare").json()["detail"]
        assert "too long" in register(server, "语" * 100, "bare", alpha=8).json()["detail"]
        register(server, "bare", "bare", alpha=8).raise_for_status()
        before = speak(server, lora_name="bare").content
    with serving_fake(tmp_path, lora_dir=tmp_path) as server:
        assert server.http.get("/loras").json() == [{"name": "bare"}]
        assert speak(server, lora_name="bare").content == before != speak(server).content
        register(server, "bare", "bare", alpha=16).raise_for_status()  # A script may register at every start.
        assert speak(server, lora_name="bare").content != before


def test_a_model_that_names_an_adapter_chooses_it(tmp_path):
    def create(**fields):
        return server.http.post("/v1/audio/speech", json={"input": "Hello.", "seed": 1, **fields}).content

    with serving_fake(tmp_path, lora_dir=tmp_path) as server:
        register(server, "anna", write_fake_adapter(tmp_path / "anna")).raise_for_status()
        assert create(model="anna") == create(lora_name="anna") != create(model="tts-1")


def test_the_base_model_never_stands_in_for_an_adapter_whose_registration_cannot_be_read(tmp_path):
    def create(model):
        return server.http.post("/v1/audio/speech", json={"input": "Hello.", "model": model})

    with serving_fake(tmp_path, lora_dir=tmp_path, lora_shared=True) as server:
        (tmp_path / ".registered" / "anna.lora").mkdir(parents=True)
        assert create("anna").is_server_error and not server.backend.requests
        assert create("语" * 100).is_success


async def test_an_adapter_speaks_in_its_own_voice_and_as_a_voice_at_every_door_after_a_restart(tmp_path):
    with serving_fake(tmp_path, lora_dir=tmp_path) as server:
        register(server, "tuned", write_fake_adapter(tmp_path / "tuned")).raise_for_status()
        adapted = [await doors.speak(server, door, "Hello.", lora_name="tuned", seed=1) for door in doors.DOORS]
        assert not any(sequence.reference or sequence.prompt for sequence in server.backend.requests)
        server.http.post("/v1/audio/voices", data={"name": "anna", "lora_name": "tuned"}).raise_for_status()
        server.http.delete("/loras/tuned").raise_for_status()
    shutil.rmtree(tmp_path / "tuned")
    with serving_fake(tmp_path, lora_dir=tmp_path) as server:
        for door, before in zip(doors.DOORS, adapted, strict=True):
            assert (await doors.speak(server, door, "Hello.", voice="anna", seed=1)).audio == before.audio != b""


@pytest.fixture
def replicas(tmp_path):
    for name in ("warm", "cold"):
        write_fake_adapter(tmp_path / name)
    shared = {"lora_dir": tmp_path, "lora_shared": True}
    with serving_fake(tmp_path, **shared) as first, serving_fake(tmp_path, **shared) as second:
        yield first, second


def test_a_name_means_the_same_adapter_on_every_replica_also_after_it_is_reused(replicas):
    first, second = replicas
    takes = []
    for path in ("warm", "cold"):
        register(first, "a", path).raise_for_status()
        takes.append(speak(second, lora_name="a").content)
        assert takes[-1] == speak(first, lora_name="a").raise_for_status().content
        first.http.delete("/loras/a").raise_for_status()
        assert "not registered" in speak(second, lora_name="a").text
    assert takes[0] != takes[1]


async def test_only_one_of_two_rivals_gets_a_name_and_the_loser_then_uses_the_winners(replicas):
    rivals = [asyncio.to_thread(register, *each) for each in zip(replicas, "aa", ["warm", "cold"], strict=True)]
    assert sorted(answer.status_code for answer in await asyncio.gather(*rivals)) == [200, 400]
    assert len({speak(server, lora_name="a").raise_for_status().content for server in replicas}) == 1


def test_an_adapter_that_an_earlier_release_recorded_as_a_link_is_still_registered(replicas, tmp_path):
    first, second = replicas
    register(first, "new", "warm").raise_for_status()
    (tmp_path / ".registered" / "team%2Fold.lora").symlink_to("../warm")
    assert second.http.get("/loras").json() == [{"name": "new"}, {"name": "team/old"}]
    assert speak(second, lora_name="team/old").raise_for_status().content == speak(second, lora_name="new").content
    second.http.delete("/loras/team/old").raise_for_status()
    assert (tmp_path / "warm" / "lora_weights.safetensors").exists()
