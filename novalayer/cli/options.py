"""Turns the declared settings into flags, and merges them with a settings file."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import click
import typer
from typer.core import TyperCommand, TyperOption

from novalayer.settings_file import with_file
from strategies.registry import ALGORITHMS
from strategies.run_settings import algorithms_using, all_declarations
from strategies.settings.schema import AUTO, Declaration
from task.common.errors import SettingsError, suggestion
from task.common.plugins import is_reference

ConfigArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG.toml]", help="A file of settings. Flags override it."),
]
OutOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new folder for the run. The default is one under runs/."),
]


def with_settings(names: Collection[str]) -> type[TyperCommand]:
    """Return a command class that takes the named settings as flags."""

    class Command(TyperCommand):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.params += [
                _flag(d, hidden=d.name not in names) for d in all_declarations().values()
            ]

        def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
            try:
                return super().parse_args(ctx, list(args))
            except click.NoSuchOption as error:
                name = error.option_name.lstrip("-")
            if not any(is_reference(arg) or arg.endswith(".toml") for arg in args):
                known = [o.lstrip("-") for param in self.params for o in param.opts if o[0] == "-"]
                raise SettingsError(f"Unknown setting {name}.{suggestion(name, known)}")
            # A user's own algorithm may declare it. Resolving the settings refuses it otherwise.
            unknown = Declaration(name, AUTO, allowed="", help="", choices=(), is_text=True)
            if not re.fullmatch(r"\w[\w-]*", name) or any(
                f"--{name}" in p.opts for p in self.params
            ):
                raise SettingsError(f"Unknown option -{name}.")
            self.params.append(_flag(unknown, hidden=True))
            return self.parse_args(ctx, args)

    return Command


def flag_values(context: click.Context) -> dict[str, object]:
    return dict(context.meta.get(__name__, {}))


def gather(context: click.Context, config: Path | None) -> dict[str, object]:
    """Return the file's settings, overridden by the flags."""
    return with_file(config, flag_values(context))


def _flag(declaration: Declaration, *, hidden: bool) -> TyperOption:
    def remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta.setdefault(__name__, {})[declaration.name] = value

    users = algorithms_using(declaration.name)
    panel = (
        "The job" if not users else "Training" if len(users) == len(ALGORITHMS) else "Algorithms"
    )
    only = f" Only for {', '.join(users)}." if panel == "Algorithms" else ""
    default = "" if declaration.default in (AUTO, "") else f" Default: {declaration.default}."
    return TyperOption(
        param_decls=[f"--{declaration.name}"],
        metavar="",
        help=f"{declaration.help} Takes {declaration.allowed}.{default}{only}",
        callback=remember,
        expose_value=False,
        hidden=hidden,
        rich_help_panel=panel,
    )
