"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from novalayer.cli.options import ConfigArgument, flag_values
from novalayer.cli.runs import RayOption
from novalayer.comparison.design import Design
from novalayer.comparison.runner import run_comparison
from novalayer.settings_file import take_out
from server_app.run.directory import default_path, read_settings_file
from task.common.errors import SettingsError


def compare(
    context: Context,
    config: ConfigArgument = None,
    algorithms: Annotated[
        str | None, Option(metavar="A,B,C", help="The algorithms to compare.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N", help="How many seeds, or a list. Default: 3.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="SETTING=A,B", help="Try each of these values. It may be repeated."),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="NAME", help="What to subtract. Default: fedavg, or else the first."),
    ] = None,
    target_accuracy: Annotated[
        str | None,
        Option(metavar="SHARE", help="Count rounds to this. Default: 95% of the baseline's."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder, or a comparison to continue or add to."),
    ] = None,
    ray_address: RayOption = None,
) -> None:
    """Run algorithms over the same seeds, and sum them up in a table and a report."""
    flags = flag_values(context)
    design = Design()
    if "algorithm" in flags and algorithms:
        raise SettingsError("algorithm would be ignored: algorithms is given.")
    if config:
        from_file = read_settings_file(config)
        out = take_out(from_file, out)
        design = design.overridden(from_file, config.parent)
    own = {
        "algorithms": algorithms,
        "seeds": seeds,
        "sweep": _sweep(sweep) if sweep else None,
        "baseline": baseline,
        "target-accuracy": target_accuracy,
    }
    design = design.overridden(flags | {n: value for n, value in own.items() if value is not None})
    run_comparison(design, out or default_path("comparison"), ray_address)


def _sweep(flags: list[str]) -> dict[str, list[str]]:
    sweep: dict[str, list[str]] = {}
    for flag in flags:
        name, _, text = flag.partition("=")
        values = [value.strip() for value in text.split(";" if ";" in text else ",")]
        if not any(values):
            raise SettingsError(f"--sweep takes SETTING=A,B, such as lr=0.01,0.1; got {flag!r}.")
        sweep.setdefault(name.strip().lstrip("-"), []).extend(filter(None, values))
    return sweep
