"""Turns the declared settings into flags."""

import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import click
import typer
from typer.core import TyperCommand, TyperOption

from strategies.registry import ALGORITHMS
from strategies.run_settings import algorithms_using, all_declarations
from strategies.settings.schema import AUTO, Declaration
from task.common import SettingsError, suggestion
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
            self.params += [_flag(d, hidden=n not in names) for n, d in all_declarations().items()]

        def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
            known = {option for param in self.get_params(ctx) for option in param.opts}
            arguments = {param.name for param in self.params if isinstance(param, click.Argument)}
            # A user's own algorithm may declare more. Resolving the settings refuses the rest.
            is_open = any(is_reference(arg) or arg.endswith(".toml") for arg in args)
            switches = {
                f"--{n}" for n, declared in all_declarations().items() if declared.is_switch
            }
            words, own = list(args), {}
            for place, word in enumerate(takewhile("--".__ne__, args)):
                option = word.partition("=")[0]
                following = args[place + 1] if place + 1 < len(args) else "--"
                is_bare = word == option and following.startswith("--")  # A bool needs no value.
                if is_bare and option in switches:
                    words[place] = f"{option}=true"
                is_value = place > 0 and words[place - 1] in known and words[place - 1][0] == "-"
                if is_value or option in known or not re.fullmatch(r"--\w[\w-]*", option):
                    continue
                name = option.removeprefix("--")
                if name in arguments:
                    raise SettingsError(
                        f"There is no flag {option}: give its value alone, as an argument."
                    )
                if not is_open:
                    hint = suggestion(name, [o.lstrip("-") for o in known if o.startswith("-")])
                    raise SettingsError(f"Unknown setting {name}.{hint}")
                own[name] = _flag(Declaration(name, AUTO, "", "", {}, True), hidden=True)
                if is_bare:
                    words[place] = f"{option}=true"
            self.params += own.values()
            return super().parse_args(ctx, words)

    return Command


def flag_values(context: click.Context) -> dict[str, object]:
    return dict(context.meta.get(__name__, {}))


def _flag(declaration: Declaration, *, hidden: bool) -> TyperOption:
    def remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta.setdefault(__name__, {})[declaration.name] = value

    users = algorithms_using(declaration.name)
    panel, only = "Training" if users else "The job", ""
    if 0 < len(users) < len(ALGORITHMS):
        panel, only = "Algorithms", f" Only for {', '.join(users)}."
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
