"""The `voxpool` command."""

import sys

import typer

from voxpool.errors import VoxpoolError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _voxpool() -> None:
    """Speak and serve with the VoxCPM text-to-speech models."""


def main() -> None:
    """Run the command line. A failure that the user can mend is one message and a non-zero exit."""
    try:
        app(prog_name="voxpool")
    except (VoxpoolError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
