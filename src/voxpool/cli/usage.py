"""`voxpool usage`."""

import csv
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from voxpool.cli.options import AsJson
from voxpool.server.accounts.usage_file import KeyUsage, read_usage
from voxpool.server.settings import default_usage_path

_DAY = ["%Y-%m-%d"]
# A spreadsheet would take such a name for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(r"[^a-z(].*|true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-.]?\d.*", re.I)


def usage(
    usage_db: Annotated[
        Path | None,
        typer.Option(envvar="VOXPOOL_USAGE_DB", help="A usage file, or a folder. Default: $VOXPOOL_HOME/usage.db."),
    ] = None,
    since: Annotated[datetime | None, typer.Option(formats=_DAY, metavar="DATE", help="The first day, in UTC.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DAY, metavar="DATE", help="The last day, in UTC.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV in place of the table.")] = False,
) -> None:
    """Print each key's requests, characters and seconds of audio."""
    if as_json and as_csv:
        raise typer.BadParameter("Give --json or --csv, not both.")
    if since and until and since > until:
        raise typer.BadParameter("--since is later than --until, so no day lies between them.")
    path = (usage_db or default_usage_path()).expanduser()
    totals = read_usage(path, since.date() if since else None, until.date() if until else None)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(totals)).decode())
    elif as_csv:
        _print_csv(totals)
    else:
        _print_table(totals)


def _print_csv(totals: list[KeyUsage]) -> None:
    """Print the totals as CSV. An apostrophe before a name tells a spreadsheet to keep it as text."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(KeyUsage.__struct_fields__)
    for total in totals:
        name = f"'{total.key}" if _NOT_TEXT.fullmatch(total.key) else total.key
        writer.writerow([name, total.requests, total.characters, f"{total.audio_seconds:.3f}"])


def _print_table(totals: list[KeyUsage]) -> None:
    """Print the totals in columns, for a person."""
    width = max([len("Key"), *(len(total.key) for total in totals)])
    print(f"{'Key':<{width}}  {'Requests':>12}  {'Characters':>14}  {'Audio seconds':>14}")
    for total in totals:
        print(f"{total.key:<{width}}  {total.requests:>12,}  {total.characters:>14,}  {total.audio_seconds:>14,.1f}")
