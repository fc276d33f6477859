"""A site's own scores, in its own log."""

from strategies.protocol.messages import Instruction
from strategies.protocol.scores import Scores
from task.common import log
from task.objectives.headline import label, shown
from task.objectives.tallies import Metrics, Tally, site_metrics


def log_scores(scores: Scores, instruction: Instruction) -> None:
    parts = []
    for kind, score in (("global", scores.of_global), ("personal", scores.of_personal)):
        if score:
            figures = _headlines(score.tally, score.means) or f"loss {score.loss:.4f}"
            parts.append(f"{kind} model: {figures}")
    if baseline := _headlines(scores.of_baseline):
        parts.append(f"a constant prediction: {baseline}")
    # A round's model is scored when it arrives, with the next round's message.
    when = f"After round {instruction.stamp.round - 1}"
    samples = f"{scores.samples} {'test' if instruction.on_test else 'held-out'} samples"
    log.info("%s, on this site's %s: %s.", when, samples, "; ".join(parts))


def _headlines(*tallies: Tally | None) -> str:
    metrics: Metrics = {}
    for tally in filter(None, tallies):
        metrics |= site_metrics(tally)
    known = (name for name in shown(metrics) if metrics[name] is not None)
    return ", ".join(f"{label(name)} {metrics[name]:.4f}" for name in known)
