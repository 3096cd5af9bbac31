from urllib.parse import quote

import pytest

from tests.support.checkpoints import write_adapter


def test_an_adapter_is_registered_heard_and_removed(server):
    def speak(**fields):
        return server.generate("Good morning.", seed=1, response_format="pcm", **fields)

    write_adapter(server.folder / "adapters" / "warm")
    assert server.http.post("/loras", json={"name": "warm", "path": "warm"}).json() == {"name": "warm"}
    assert server.http.get("/loras").json() == [{"name": "warm"}]
    assert server.http.get("/info").json()["lora"]["registered_names"] == ["warm"]
    assert speak(lora_name="warm").raise_for_status().content != speak().content
    assert server.http.delete("/loras/warm").json() == {"name": "warm"}
    assert server.http.get("/loras").json() == []
    assert speak(lora_name="warm").status_code == server.http.delete("/loras/warm").status_code == 400


@pytest.mark.parametrize("name", ["team/anna", "ända ?#%"])
def test_any_name_that_was_registered_can_be_removed(server, name):
    folder = write_adapter(server.folder / "adapters" / name)
    server.http.post("/loras", json={"name": name, "path": str(folder)}).raise_for_status()
    assert server.http.delete(f"/loras/{quote(name, safe='')}").json() == {"name": name}
    assert 'route="/loras/{name}"' in server.http.get("/metrics").text


@pytest.fixture(scope="module")
def outside(server):
    write_adapter(server.folder / "adapters-private")
    (server.folder / "adapters" / "link").symlink_to(server.folder / "adapters-private")
    return server.folder / "adapters-private"


@pytest.mark.parametrize(
    "path", ["{}", "../adapters-private", "link", "missing", "a\0b", pytest.param("x" * 4000, id="long")]
)
def test_a_path_must_lead_to_something_inside_the_adapter_folder(server, outside, path):
    response = server.http.post("/loras", json={"name": "stray", "path": path.format(outside)})
    assert response.status_code == 400
    assert "--lora-dir" in response.json()["detail"]


def test_a_server_without_lora_says_how_to_turn_it_on(small_server):
    assert small_server.http.get("/loras").json() == []
    response = small_server.http.post("/loras", json={"name": "a", "path": "."})
    assert response.status_code == 400
    assert "NANOVLLM_LORA_ENABLED" in response.json()["detail"]
