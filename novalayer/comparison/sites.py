"""Each client's score under each algorithm, with its test count and an interval."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from novalayer.comparison import held_out
from novalayer.comparison.intervals import Estimate, wilson
from novalayer.comparison.summary import Line, Summary
from novalayer.report.baseline import baseline_at
from novalayer.report.metric import Metric


@dataclass(frozen=True)
class SiteScore:
    name: str
    samples: int
    """How many one seed scores, over all its folds."""
    score: float | None
    interval: tuple[float, float] | None
    trivial: float | None


@dataclass(frozen=True)
class SiteScores:
    """One line of the comparison, at each client."""

    line: Line
    clients: dict[str, SiteScore]
    method: str
    """What the intervals are, as a sentence."""
    only_seed: int | None
    """Given where the other seeds are left out, because they invent other clients."""


def site_scores(summary: Summary) -> list[SiteScores]:
    return [_of_line(line, summary.metric) for line in summary.lines if line.figures]


def _of_line(line: Line, metric: Metric) -> SiteScores:
    splits, only_seed = list(line.figures), None
    if line.runs[splits[0]].invented_clients and len({split.seed for split in splits}) > 1:
        only_seed = splits[0].seed
        splits = [split for split in splits if split.seed == only_seed]
    runs = [line.runs[split] for split in splits]
    seeds = len({split.seed for split in splits})
    overlap = held_out.overlap(runs)
    by_rows = line.is_mean_of_rows(metric)

    counts: dict[str, int] = defaultdict(int)
    scores: dict[str, list[tuple[float, int]]] = defaultdict(list)
    trivial: dict[str, list[tuple[float, int]]] = defaultdict(list)
    names: dict[str, str] = {}
    for run in runs:
        names |= run.names
        own = metric.by_client(run)
        for client, samples in held_out.scored_samples(run).items():
            counts[client] += samples
            for found, value in (
                (scores, own.get(client)),
                (trivial, baseline_at(run, metric, client)),
            ):
                if value is not None:
                    found[client].append((value, samples))

    clients = {}
    for client in filter(counts.get, names):
        samples, score = max(round(counts[client] / seeds), 1), _weighted_mean(scores[client])
        interval = None
        if score is not None and by_rows:
            interval = wilson(score, samples)
        elif score is not None and overlap is not None:
            interval = _over_splits(score, [value for value, _ in scores[client]], overlap, metric)
        baseline = _weighted_mean(trivial[client])
        clients[client] = SiteScore(names[client], samples, score, interval, baseline)
    return SiteScores(line, clients, _method(by_rows, overlap), only_seed)


def _weighted_mean(pairs: list[tuple[float, int]]) -> float | None:
    return statistics.fmean([v for v, _ in pairs], [w for _, w in pairs]) if pairs else None


def _over_splits(
    score: float, values: list[float], overlap: float, metric: Metric
) -> tuple[float, float] | None:
    estimate = Estimate.of(values, overlap)
    # A few splits that score alike, such as 100% of three patients, prove no certainty.
    if estimate is None or not estimate.margin:
        return None
    low, high = score - estimate.margin, score + estimate.margin
    is_bounded = metric.is_percentage or metric.is_up_to_one
    if metric.name in ("mae", "rmse") or (is_bounded and metric.name != "r2"):
        low = max(low, 0)
    return low, min(high, 1) if is_bounded else high


def _method(by_rows: bool, overlap: float | None) -> str:
    if by_rows:
        return "In brackets is Wilson's 95% interval for that many samples."
    if overlap is not None:
        return "In brackets is a 95% interval over the splits, corrected for their overlap."
    return "An interval needs several different splits of each client's samples: use --folds 5."
