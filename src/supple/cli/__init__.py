"""The `supple` command. Each subcommand is a function in a file of its own, which imports what is slow when it runs."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

import supple
from supple.cli.bench import bench
from supple.cli.compile import compile
from supple.cli.doctor import doctor
from supple.cli.generate import generate
from supple.cli.inspect import inspect
from supple.cli.output import printable
from supple.cli.report import report
from supple.cli.run import run
from supple.cli.serve import serve
from supple.errors import SuppleError, UnsupportedError

REFUSED, UNSUPPORTED = 1, 3
"""Exit codes. Wrong usage gives 2, and an interrupt 130."""

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (compile, run, generate, serve, bench, inspect, report, doctor):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"supple {supple.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Compile PyTorch and ONNX models to native code, and run them.

    \b
    Examples:
      supple compile model.onnx -o model.supple
      supple run model.supple x.npy -o y.npy
      supple bench model.onnx

    \b
    Exit codes: 0 success, 1 a bad file or input, 2 wrong usage,
    3 a valid model that Supple cannot compile.
    """


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows a pipe has a code page that lacks most letters
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        app(arguments, prog_name="supple")
    except SuppleError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(UNSUPPORTED if isinstance(error, UnsupportedError) else REFUSED)
