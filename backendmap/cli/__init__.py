"""The command line."""

from __future__ import annotations

import typer

from backendmap.cli.convert import convert
from backendmap.cli.doctor import doctor
from backendmap.cli.inspect import inspect
from backendmap.cli.output import escape_diagnostics
from backendmap.cli.plan import plan, verify

app = typer.Typer(
    help="One interface to the layers and weights of every PyTorch training backend.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (doctor, inspect, plan, verify, convert):
    app.command()(escape_diagnostics()(command))
