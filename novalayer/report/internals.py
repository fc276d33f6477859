"""Figures of what FedNova and FLAYER did in each round."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, PercentFormatter

from novalayer.report.curves import with_legend
from novalayer.report.panels import BLUE, COLOURS, ORANGE, Panel, label_rounds, new_axes
from novalayer.results import Run

_MOST_DOTS = 1500


def algorithm_panels(run: Run, blocks: Sequence[str]) -> Iterator[Panel]:
    """A quantity that never differs, as under equal work or uniform rates, gets no panel."""
    work = _reported(run, "a")
    if _differs(work):
        axes = _spread(work, "Clients' aᵢ")
        rows = [row for row in run.metrics if "tau_eff" in row["server"]]
        taus = [(row["round"], row["server"]["tau_eff"]) for row in rows]
        axes.plot(*zip(*taus, strict=True), color=ORANGE, label="τ_eff", marker=".")
        axes.set_ylim(bottom=0)
        caption = "aᵢ measures a client's work. Each update is divided by it, and scaled to τ_eff."
        yield _panel(axes, "fednova-work", "FedNova's local work", caption, "Effective steps")
    weights = _reported(run, "mixing_weight")
    if _differs(weights):
        axes = _shares(weights)
        caption = "How much of its own head a client keeps at the start of a round."
        yield _panel(axes, "flayer-mixing", "FLAYER's mixing weights", caption, "Own head's weight")
    rates = _reported(run, "block_rates")
    if any(len(set(own)) > 1 for clients in rates.values() for own in clients):
        caption = "The median over clients, in a band from the 10th to the 90th percentile."
        axes = _block_rates(rates, blocks)
        yield _panel(axes, "flayer-rates", "FLAYER's block rates", caption, "Rate")


def upload_share(run: Run) -> float | None:
    """Return the share of the model's entries that a client's mask lets through, if not all."""
    shares = _reported(run, "upload_share")
    last = float(np.median(shares[max(shares)])) if shares else 1
    return last if last < 1 else None


def _differs(by_round: dict[int, list[float]]) -> bool:
    return len({value for values in by_round.values() for value in values}) > 1


def _reported(run: Run, detail: str) -> dict[int, list[Any]]:
    found = {
        row["round"]: [own[detail] for own in row["clients"].values() if detail in own]
        for row in run.metrics
    }
    return {number: values for number, values in found.items() if values}


def _spread(by_round: dict[int, list[float]], label: str) -> Axes:
    """Draw a dot per client and round, or a band where the dots would be too many."""
    axes = new_axes()
    if sum(map(len, by_round.values())) <= _MOST_DOTS:
        dots = [(number, value) for number, values in by_round.items() for value in values]
        axes.plot(*zip(*dots, strict=True), "o", color=BLUE, ms=3, mew=0, alpha=0.55, label=label)
    else:
        low, high = np.array([np.percentile(v, (10, 90)) for v in by_round.values()]).T
        label += ", middle 80%"
        axes.fill_between(list(by_round), low, high, color=BLUE, alpha=0.25, label=label)
    return axes


def _shares(by_round: dict[int, list[float]]) -> Axes:
    axes = _spread(by_round, "Clients")
    medians = [np.median(values) for values in by_round.values()]
    axes.plot(list(by_round), medians, color=ORANGE, label="Median")
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _block_rates(by_round: dict[int, list[list[float]]], names: Sequence[str]) -> Axes:
    axes = new_axes()
    blocks = min(len(rates) for clients in by_round.values() for rates in clients)
    for block in range(blocks):
        values = [[rates[block] for rates in clients] for clients in by_round.values()]
        low, middle, high = np.array([np.percentile(v, (10, 50, 90)) for v in values]).T
        colour = COLOURS[block] if blocks <= len(COLOURS) else colormaps["viridis"](block / blocks)
        in_legend = block % math.ceil(blocks / 12) == 0 or block == blocks - 1
        name = names[block] if len(names) == blocks else f"Block {block}"  # As in older runs.
        label = name if in_legend else None
        axes.plot(list(by_round), middle, color=colour, marker=".", label=label)
        axes.fill_between(list(by_round), low, high, color=colour, alpha=0.15, lw=0)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    return axes


def _panel(axes: Axes, name: str, title: str, caption: str, quantity: str) -> Panel:
    axes.set_ylabel(quantity)
    label_rounds(axes)
    return Panel(name, title, caption, with_legend(axes))
