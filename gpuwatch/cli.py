"""The `gpuwatch` command."""

import sys
from typing import Annotated, Any

import typer

from gpuwatch import __version__
from gpuwatch.commands.compare import compare
from gpuwatch.commands.demo import demo
from gpuwatch.commands.doctor import doctor
from gpuwatch.commands.options import BAD_INPUT
from gpuwatch.commands.report import report
from gpuwatch.commands.run import run
from gpuwatch.errors import GpuwatchError, log

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (report, compare, doctor, demo):
    app.command()(command)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Says why your GPU is idle: the cause, the line and the fix."""
    if version or context.invoked_subcommand is None:
        print(f"gpuwatch {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> None:
    usage_error: Any = typer.BadParameter.__base__  # typer does not export it
    try:
        sys.exit(app(prog_name="gpuwatch", standalone_mode=False))
    except GpuwatchError as error:
        log(str(error))
    except usage_error as error:
        log(" ".join(error.format_message().split()))
    except typer.Abort:
        sys.exit(130)
    sys.exit(BAD_INPUT)
