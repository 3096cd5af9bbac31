"""`voxpool keys`."""

from pathlib import Path
from typing import Annotated

import typer

from voxpool.cli.options import note
from voxpool.server.accounts.keys import add_key, change_key, read_keys, remove_key, rotate_key

app = typer.Typer(help="Make, change and remove the server's named keys.", no_args_is_help=True, rich_markup_mode=None)

KeysFile = Annotated[Path, typer.Option(envvar="VOXPOOL_KEYS_FILE", help="The file that `serve --keys-file` reads.")]
MaxStreams = Annotated[int | None, typer.Option(metavar="N", help="Requests that it may have open at once.")]
RequestsPerMinute = Annotated[int | None, typer.Option(metavar="N", help="Requests that it may make in any minute.")]
CharactersPerMonth = Annotated[int | None, typer.Option(metavar="N", help="Characters spoken in a month, in UTC.")]

_SCOPES = typer.Option(help="Any of speak, voices and admin, with commas.")
_PRIORITY = typer.Option(help="The highest priority that it gets: live or batch.")


@app.command()
def add(
    name: str,
    keys_file: KeysFile,
    scopes: Annotated[str, _SCOPES] = "speak,voices",
    max_streams: MaxStreams = None,
    requests_per_minute: RequestsPerMinute = None,
    characters_per_month: CharactersPerMonth = None,
    priority: Annotated[str, _PRIORITY] = "live",
) -> None:
    """Make a key and print its secret. Only a hash is kept, so the secret cannot be shown again."""
    secret = add_key(
        keys_file.expanduser(),
        name,
        _split_scopes(scopes),
        max_streams=max_streams,
        requests_per_minute=requests_per_minute,
        characters_per_month=characters_per_month,
        priority=priority,
    )
    print(secret)
    note(f"Added the key {name} to {keys_file}.")


@app.command("set")
def set_fields(
    name: str,
    keys_file: KeysFile,
    scopes: Annotated[str | None, _SCOPES] = None,
    max_streams: MaxStreams = None,
    requests_per_minute: RequestsPerMinute = None,
    characters_per_month: CharactersPerMonth = None,
    priority: Annotated[str | None, _PRIORITY] = None,
) -> None:
    """Change a key's scopes or limits. A limit of 0 takes the limit away."""
    limits = {
        "max_streams": max_streams,
        "requests_per_minute": requests_per_minute,
        "characters_per_month": characters_per_month,
    }
    changes: dict[str, object] = {field: limit or None for field, limit in limits.items() if limit is not None}
    if scopes is not None:
        changes["scopes"] = _split_scopes(scopes)
    if priority is not None:
        changes["priority"] = priority
    change_key(keys_file.expanduser(), name, **changes)
    note(f"Changed the key {name}." if changes else "Nothing was changed: name a flag, such as --scopes.")


@app.command()
def rotate(name: str, keys_file: KeysFile) -> None:
    """Give a key a new secret, and print it. The old one stops working. Its voices, limits and usage stay."""
    print(rotate_key(keys_file.expanduser(), name))


@app.command("list")
def list_keys(keys_file: KeysFile) -> None:
    """Print each key's name, scopes, limit on streams and priority, and any other limits, separated by tabs."""
    for key in read_keys(keys_file.expanduser()):
        columns = [key.name, ",".join(key.scopes), f"max-streams={key.max_streams or 'none'}", key.priority]
        if key.requests_per_minute:
            columns.append(f"requests-per-minute={key.requests_per_minute}")
        if key.characters_per_month:
            columns.append(f"characters-per-month={key.characters_per_month}")
        print(*columns, sep="\t")


@app.command()
def remove(name: str, keys_file: KeysFile) -> None:
    """Remove a key. Its voices pass to nobody, not even to a later key of that name."""
    key = remove_key(keys_file.expanduser(), name)
    note(f"Removed the key {name}. Any voices of its own stay on disk: `voxpool voices list --key {key.account}`.")


def _split_scopes(scopes: str) -> list[str]:
    """Return the scopes in a flag's text, each once."""
    return list(dict.fromkeys(scopes.replace(",", " ").split()))
