import hashlib
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from voxpool.cli import app
from voxpool.errors import ConfigError
from voxpool.server.accounts.keyring import Keyring
from voxpool.server.accounts.keys import add_key, digest, parse_keys, read_keys

STORED = Path(__file__).parents[1] / "data/keys/version-1.json"


def keys(file, *arguments):
    return CliRunner().invoke(app, ["keys", *arguments, "--keys-file", str(file)], catch_exceptions=False).stdout


def test_a_key_is_printed_once_and_only_its_hash_is_kept(tmp_path):
    file = tmp_path / "new/keys.json"
    [secret] = keys(file, "add", "alice").splitlines()
    assert secret not in file.read_text() and hashlib.sha256(secret.encode()).hexdigest() in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o640)
    keys(file, "add", "bob@example.org", "--scopes", "speak, admin", "--max-streams", "3", "--priority", "batch")
    assert (
        keys(file, "list")
        == "alice\tspeak,voices\tmax-streams=none\tlive\nbob@example.org\tspeak,admin\tmax-streams=3\tbatch\n"
    )
    assert Keyring([], file).find(digest(secret)).name == "alice"
    keys(file, "remove", "alice")
    assert Keyring([], file).find(digest(secret)) is None
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((["add", name], "name has up to") for name in ("../up", ".hidden", "a\n", "", "(api-key)", "a" * 65)),
        (["add", "Alice"], "already named"),
        (["add", "bob", "--scopes", "speak,root"], r"^\['speak', 'root'\] will not do. A key's scopes are"),
        (["add", "bob", "--scopes", ""], "scopes are"),
        (["add", "bob", "--priority", "urgent"], "^'urgent' will not do. A key's priority is live or batch"),
        (["add", "bob", "--requests-per-minute", "0"], "requests_per_minute is 1 or more"),
        (["set", "alice", "--characters-per-month", "-5"], "characters_per_month is 1 or more"),
        *(([command, "bob"], "no key named") for command in ("remove", "rotate", "set")),
    ],
)
def test_a_refused_change_leaves_the_file_as_it_was(tmp_path, arguments, cause):
    (file := tmp_path / "keys.json").write_bytes(STORED.read_bytes())
    with pytest.raises(ConfigError, match=cause):
        keys(file, *arguments)
    assert file.read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("command", ["remove", "rotate", "set"])
def test_a_mistyped_path_is_named_and_nothing_is_made_there(tmp_path, command):
    with pytest.raises(ConfigError, match="Cannot read the keys file"):
        keys(tmp_path / "mistyped" / "keys.json", command, "alice")
    assert not (tmp_path / "mistyped").exists()


def test_keys_that_are_added_at_once_are_all_kept(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda index: add_key(tmp_path / "keys", f"key{index}"), range(16)))
    assert len(read_keys(tmp_path / "keys")) == 16


@pytest.mark.parametrize("saved", [lambda data: data, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")])
def test_a_stored_version_1_file_opens(tmp_path, saved):
    (tmp_path / "keys").write_bytes(saved(STORED.read_bytes()))
    key = Keyring([], tmp_path / "keys").find(digest("an example"))
    assert (key.name, key.scopes, key.max_streams, key.priority) == ("alice", ("speak", "voices"), 4, "batch")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.update(version=3), "version 3"),
        (lambda file: file["keys"][0].update(max_stream=1), "max_stream"),
        (lambda file: file["keys"].append(file["keys"][0] | {"name": "bob"}), "same number"),
    ],
)
def test_a_file_that_was_edited_wrongly_is_refused_by_its_cause(change, cause):
    change(file := json.loads(STORED.read_text()))
    with pytest.raises(ConfigError, match=cause):
        parse_keys(json.dumps(file).encode(), STORED)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 300), st.integers(0, 5), st.binary(max_size=5))
def test_a_damaged_file_is_refused_or_names_only_plain_folders(start, length, junk):
    data = STORED.read_bytes()
    try:
        found = parse_keys(data[:start] + junk + data[start + length :], STORED)
    except ConfigError as error:
        assert str(STORED) in str(error)
    else:
        assert all(Path(key.name).name == key.name and key.name[0].isalnum() for key in found)


def test_rotating_prints_only_the_new_secret_and_changes_nothing_else(tmp_path):
    file = shutil.copy(STORED, tmp_path / "keys.json")
    [before] = read_keys(file)
    result = CliRunner().invoke(app, ["keys", "rotate", "alice", "--keys-file", str(file)])
    [secret] = result.output.splitlines()
    assert read_keys(file) == [msgspec.structs.replace(before, sha256=digest(secret))]


def test_limits_are_given_changed_and_taken_away(tmp_path):
    file = tmp_path / "keys.json"
    keys(file, "add", "alice", "--requests-per-minute", "60", "--characters-per-month", "1000")
    assert keys(file, "list").split()[-2:] == ["requests-per-minute=60", "characters-per-month=1000"]
    keys(file, "set", "alice", "--requests-per-minute", "0", "--max-streams", "2", "--scopes", "speak")
    assert keys(file, "list") == "alice\tspeak\tmax-streams=2\tlive\tcharacters-per-month=1000\n"


def test_setting_nothing_is_not_called_a_change(tmp_path):
    keys(tmp_path / "keys.json", "add", "alice")
    result = CliRunner().invoke(app, ["keys", "set", "alice", "--keys-file", str(tmp_path / "keys.json")])
    assert "Nothing was changed" in result.output


def test_a_stored_version_2_file_opens():
    alice, bob = read_keys(STORED.with_name("version-2.json"))
    assert (alice.caller.name, alice.sha256) == ("alice", digest("an example"))
    assert (bob.caller.name, bob.requests_per_minute, bob.characters_per_month) == (f"bob+{bob.id}", 60, 1_000_000)
