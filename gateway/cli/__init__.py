"""The `duplex-gateway` command."""

import difflib
import os
import sys

import typer

from duplex_codecs import MediaError
from gateway.base.errors import AlreadyPrinted, UserError
from gateway.cli.call import call
from gateway.cli.check import check
from gateway.cli.compare import compare
from gateway.cli.export import export
from gateway.cli.replay import replay
from gateway.cli.serve import serve
from gateway.cli.terminal import plain
from gateway.cli.units import units
from gateway.cli.worker import worker

app = typer.Typer(
    help="The front door for realtime voice-and-video models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, worker, check, call, units, replay, compare, export):
    app.command()(command)


def main() -> None:
    try:
        _check_variables()
        sys.exit(app(sys.argv[1:] or ["--help"], "duplex-gateway", standalone_mode=False))
    except typer.TyperException as error:
        typer.echo(f"error: {plain(error.format_message()).rstrip('.')}. See --help.", err=True)
        sys.exit(error.exit_code)
    except AlreadyPrinted:
        sys.exit(1)
    except (UserError, MediaError) as error:
        sys.exit(f"error: {plain(str(error))}")
    except OSError as error:
        sys.exit(f"error: {plain(f'{error.filename}: {error.strerror}' if error.filename else str(error))}")


def _check_variables() -> None:
    commands = getattr(typer.main.get_command(app), "commands", {}).values()
    known = {option.envvar for command in commands for option in command.params if option.envvar}
    for name in os.environ.keys() - known:
        if name.startswith("DUPLEX_") and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            message = f"there is no variable {name}; did you mean {near[0]}?"
            # A mistyped key would leave a gateway open. A distant name may be someone else's variable.
            if difflib.get_close_matches(name, near, 1, 0.9):
                raise UserError(message)
            typer.echo(f"warning: {plain(message)}", err=True)
