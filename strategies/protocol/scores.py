"""What a client tells the server about its held-out samples."""

from strategies.protocol.header import Count, Header
from task.objectives.tallies import Tally
from task.training.plan import Score

CHANCE_LEVEL = 0.025
"""A client tells `p_below_chance` only if it is under this."""


class Scores(Header):
    samples: Count
    of_global: Score | None
    of_personal: Score | None
    """`None` where the client uses the global model."""
    of_baseline: Tally | None = None
    """Of a constant prediction, in the last exchange."""

    def is_consistent(self) -> bool:
        scores = list(filter(None, (self.of_global, self.of_personal)))
        tallies = [tally for score in scores for tally in (score.tally, score.means) if tally]
        tallies += [self.of_baseline] if self.of_baseline else []
        return bool(scores and self.samples) and all(t.samples == self.samples for t in tallies)
