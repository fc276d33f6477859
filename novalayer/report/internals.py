"""Figures of what FedNova and FLAYER did in each round."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, PercentFormatter

from novalayer.report.curves import legend_below
from novalayer.report.panels import BLUE, COLOURS, ORANGE, Panel, canvas, gridded, label_rounds
from novalayer.results import Run

_MOST_DOTS = 1500


def algorithm_panels(run: Run) -> Iterator[Panel]:
    if a := _reported(run, "a"):
        axes = _spread(a, "Clients' aᵢ", median=False)
        taus = [
            (r["round"], r["server"]["tau_eff"]) for r in run.metrics if "tau_eff" in r["server"]
        ]
        axes.plot(*zip(*taus, strict=True), color=ORANGE, label="τ_eff", marker=".")
        axes.set_ylim(bottom=0)
        caption = "aᵢ measures a client's work. Each update is divided by it, and scaled to τ_eff."
        yield _panel(axes, "fednova-work", "FedNova's local work", caption, "Effective steps")
    if weights := _reported(run, "mixing_weight"):
        axes = _as_share(_spread(weights, "Clients"))
        caption = "How much of its own head a client keeps at the start of a round."
        yield _panel(axes, "flayer-mixing", "FLAYER's mixing weights", caption, "Own head's weight")
    if rates := _reported(run, "block_rates"):
        caption = (
            "The median over clients, in a band from the 10th to the 90th percentile. "
            "Blocks are numbered in the model's order."
        )
        yield _panel(_block_rates(rates), "flayer-rates", "FLAYER's block rates", caption, "Rate")
    if shares := _reported(run, "upload_share"):
        axes = _as_share(_spread(shares, "Clients"))
        last = np.median(shares[max(shares)])
        caption = f"The share of the model's entries that a client sends: {last:.1%} at the end."
        yield _panel(axes, "flayer-upload", "FLAYER's upload shares", caption, "Entries sent")


def _reported(run: Run, detail: str) -> dict[int, list[Any]]:
    found = {
        row["round"]: [own[detail] for own in row["clients"].values() if detail in own]
        for row in run.metrics
    }
    return {number: values for number, values in found.items() if values}


def _spread(by_round: dict[int, list[float]], label: str, *, median: bool = True) -> Axes:
    """Draw a dot per client and round, or a band where the dots would be too many."""
    axes, rounds = gridded(canvas()), list(by_round)
    if sum(map(len, by_round.values())) <= _MOST_DOTS:
        dots = [(number, value) for number, values in by_round.items() for value in values]
        axes.plot(*zip(*dots, strict=True), "o", color=BLUE, ms=3, mew=0, alpha=0.55, label=label)
    else:
        low, high = np.array([np.percentile(v, (10, 90)) for v in by_round.values()]).T
        axes.fill_between(rounds, low, high, color=BLUE, alpha=0.25, label=f"{label}, middle 80%")
    if median:
        axes.plot(rounds, [np.median(v) for v in by_round.values()], color=ORANGE, label="Median")
    return axes


def _as_share(axes: Axes) -> Axes:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _block_rates(by_round: dict[int, list[list[float]]]) -> Axes:
    axes, rounds = gridded(canvas()), list(by_round)
    blocks = min(len(rates) for clients in by_round.values() for rates in clients)
    for block in range(blocks):
        low, middle, high = np.array(
            [np.percentile([rates[block] for rates in c], (10, 50, 90)) for c in by_round.values()]
        ).T
        colour = COLOURS[block] if blocks <= len(COLOURS) else colormaps["viridis"](block / blocks)
        named = block % -(-blocks // 12) == 0 or block == blocks - 1
        axes.plot(
            rounds, middle, color=colour, marker=".", label=f"Block {block}" if named else None
        )
        axes.fill_between(rounds, low, high, color=colour, alpha=0.15, lw=0)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    return axes


def _panel(axes: Axes, name: str, title: str, caption: str, quantity: str) -> Panel:
    figure = axes.get_figure(root=True)
    assert figure is not None
    axes.set_ylabel(quantity)
    label_rounds(axes)
    legend_below(figure, axes)
    return Panel(name, title, caption, figure)
