import os
import re
from pathlib import Path

import pytest

from voxpool.config import EngineConfig
from voxpool.errors import ConfigError
from voxpool.server import Settings
from voxpool.server.process.launch import default_front_ends
from voxpool.server.settings import unknown_variables


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("VOXPOOL_", "NANOVLLM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


def test_the_defaults_are_private_and_bounded():
    settings = Settings.load()
    assert (settings.host, settings.allow_origins, settings.lora_config) == ("127.0.0.1", [], None)
    assert (settings.max_text_chars, settings.max_body_bytes, settings.client_timeout) == (100_000, 32 * 2**20, 60)
    assert Settings.load(max_num_seqs=7).engine_config().max_queued_requests == 14


def test_the_peers_variables_reach_the_engine(environment):
    pool = {"DEVICES": "0, 1", "MAX_NUM_SEQS": "16", "MAX_NUM_BATCHED_TOKENS": "8192", "MAX_MODEL_LEN": "2048"}
    pool |= {"GPU_MEMORY_UTILIZATION": "0.5", "ENFORCE_EAGER": "yes", "INFERENCE_TIMESTEPS": "6"}
    environment(**{f"NANOVLLM_SERVERPOOL_{name}": value for name, value in pool.items()})
    environment(NANOVLLM_MODEL_PATH="/models/v", NANOVLLM_SERVERPOOL_NUM_KVCACHE_BLOCKS="9", NANOVLLM_MP3_QUALITY="2")
    environment(NANOVLLM_LORA_ENABLED="true", NANOVLLM_LORA_ENABLE_DIT="0", NANOVLLM_LORA_TARGET_MODULES_LM="q_proj")
    settings = Settings.load()
    arguments = dict(settings.engine_config())
    assert [arguments[name.lower()] for name in pool] == [["cuda:0", "cuda:1"], 16, 8192, 2048, 0.5, True, 6]
    assert (arguments["model"], arguments["num_kvcache_blocks"], settings.mp3_quality) == ("/models/v", 9, 2)
    lora = arguments["lora_config"]
    assert (lora.enable_dit, lora.enable_proj, lora.target_modules_lm) == (False, True, ["q_proj"])


def test_a_path_in_an_unknown_users_home_is_refused_by_its_flag():
    with pytest.raises(ConfigError, match=r"--keys-file .* home folder"):
        Settings.load(keys_file="~no-such-user/keys.json")


def test_a_flag_wins_over_our_variable_and_that_over_the_peers(environment):
    environment(NANOVLLM_MODEL_PATH="peer", VOXPOOL_MODEL="")
    assert Settings.load().model == "peer"
    environment(VOXPOOL_MODEL="ours")
    assert Settings.load().model == "ours"
    assert Settings.load(model="flag").model == "flag"


def test_the_model_defaults_to_the_peers_folder_if_it_exists(tmp_path):
    assert Settings.load().model == "demo"
    (tmp_path / "VoxCPM1.5").mkdir()
    assert Settings.load().model == "~/VoxCPM1.5"


def test_a_bad_value_is_named_in_each_of_its_spellings(environment):
    environment(NANOVLLM_SERVERPOOL_MAX_NUM_SEQS="many")
    with pytest.raises(ConfigError, match=r"--max-num-seqs .*NANOVLLM_SERVERPOOL_MAX_NUM_SEQS.*integer"):
        Settings.load()


@pytest.mark.parametrize("key", ["", " ", ",", [""]])
def test_a_blank_key_does_not_open_the_server(key):
    with pytest.raises(ConfigError, match="it is empty"):
        Settings.load(api_key=key)


def test_the_port_variable_that_kubernetes_injects_is_ignored(environment):
    environment(VOXPOOL_PORT="tcp://10.0.0.7:80")
    assert Settings.load().port == 8000


def test_only_variables_that_nothing_reads_are_called_unknown(environment):
    environment(VOXPOOL_HOME="/data", voxpool_max_num_seqs="3", VOXPOOLS="2")
    links = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT_80_TCP PORT_80_TCP_ADDR CANARY_PORT CANARY_SERVICE_HOST"
    environment(**{f"VOXPOOL_{name}": "80" for name in links.split()})
    assert (Settings.load().max_num_seqs, unknown_variables()) == (3, [])
    environment(VOXPOOL_DEVICE="1", VOXPOOL_ZZZ="1")
    assert unknown_variables() == [
        "VOXPOOL_DEVICE is not a setting, and has no effect. Did you mean VOXPOOL_DEVICES?",
        "VOXPOOL_ZZZ is not a setting, and has no effect.",
    ]


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")
    listed = {flag.replace("-", "_") for flag in re.findall(r"^\| `--([\w-]+)`", manual, re.MULTILINE)}
    assert listed == set(Settings.model_fields) - {"lora_config"}


@pytest.mark.parametrize("variable", ["VOXPOOL_API_KEY", "VOXPOOL_KEYS_FILE"])
@pytest.mark.parametrize("value", ["", " "])
def test_a_secret_that_failed_to_load_does_not_open_the_server(environment, variable, value):
    environment(**{variable: value})
    with pytest.raises(ConfigError, match=f"{variable}.*empty"):
        Settings.load()


def test_the_engines_defaults_are_the_servers():
    assert Settings.load().engine_config() == EngineConfig(max_queued_requests=1024)


@pytest.mark.parametrize(("name", "value"), [("language", "the usual"), ("root_path", "speech")])
def test_a_bad_setting_is_named_by_its_flag(name, value):
    with pytest.raises(ConfigError, match=f"--{name.replace('_', '-')}"):
        Settings.load(**{name: value})


def test_usage_is_recorded_wherever_there_are_named_keys(environment, tmp_path):
    environment(VOXPOOL_HOME=str(tmp_path))
    assert Settings.load(api_key="a").usage_path is None
    assert Settings.load(keys_file="keys.json").usage_path == tmp_path / "usage.db"


@pytest.mark.parametrize(
    ("devices", "cores", "expected"),
    [(["cpu"] * 4, 64, 1), (["auto"], 64, 1), (["cuda:0"], 2, 1), (["cuda:0"], 16, 2), (["cuda:0"] * 8, 20, 8)],
)
def test_the_number_of_front_ends_follows_the_gpus_and_the_cores(devices, cores, expected):
    assert default_front_ends(devices, cores) == expected
