"""A comparison's best federated line, and what it did for each client."""

from novalayer.comparison import held_out
from novalayer.comparison.sites import SiteScores
from novalayer.comparison.summary import Line, Summary
from novalayer.report.headline import winners_and_losers


def leader_of(summary: Summary) -> Line | None:
    """Return the line with the best mean. `local` and `pooled` lead only where they are alone."""
    if not summary.metric.sign:
        return None
    scores = ((line, line.score(summary.metric)) for line in summary.lines)
    ranks = [
        (line.cell.algorithm not in ("local", "pooled"), summary.metric.sign * score.mean, line)
        for line, score in scores
        if score
    ]
    return max(ranks, key=lambda rank: rank[:2])[2] if ranks else None


def gains_at_clients(leader: Line, summary: Summary, scores: list[SiteScores]) -> str:
    """Set the leader beside the best line of `local` that has the same runs' samples."""
    ours = next(own for own in scores if own.line is leader)
    alone = [
        own
        for own in scores
        if own.line.cell.algorithm == "local" and _samples(own.line) == _samples(leader)
    ]
    if not alone or leader.cell.algorithm == "local":
        return ""
    theirs = max(alone, key=lambda own: _mean(own.line, summary)).clients
    pairs = (
        (site.name, site.score, theirs[c].score) for c, site in ours.clients.items() if c in theirs
    )
    known = ((name, a, b) for name, a, b in pairs if a is not None and b is not None)
    sentence = winners_and_losers(known, summary.metric)
    seed = "" if ours.only_seed is None else f", in seed {ours.only_seed}"
    return sentence and f"With {leader.cell.label}{seed}: {sentence[0].lower()}{sentence[1:]}"


def _samples(line: Line) -> dict[object, object]:
    return {split: held_out.identity(line.runs[split]) for split in line.figures}


def _mean(line: Line, summary: Summary) -> float:
    score = line.score(summary.metric)
    return summary.metric.sign * score.mean if score else float("-inf")
