"""A client's scores as a vector, and the scores of all the clients from the sum of those."""

from strategies.protocol.header import Header
from strategies.protocol.scores import Scores
from task.common import Tensor
from task.objectives.tallies import MeanTally
from task.objectives.tallies.base import require
from task.objectives.tallies.sums import Form, Reader, Writer
from task.training.plan import Score

MOST_ENTRIES = 1 << 21


class _ScoreForm(Header):
    tally: Form | None
    means: Form | None


class _ScoresForm(Header):
    of_global: _ScoreForm | None
    of_personal: _ScoreForm | None
    of_baseline: Form | None


def scores_to_vector(scores: Scores) -> tuple[Tensor, str]:
    """Also return the vector's form. Raises `ValueError` if a score is too large."""
    writer = Writer()

    def write(score: Score | None) -> _ScoreForm | None:
        if score is None:
            return None
        writer.mean(score.loss, scores.samples)
        writer.mean(score.accuracy, scores.samples)
        tally, means = (writer.tally(t) if t else None for t in (score.tally, score.means))
        return _ScoreForm(tally=tally, means=means)

    writer.counts(scores.samples)
    # All the clients need one form, also while only some of them have a personal model.
    shared, own = write(scores.of_global), write(scores.of_personal or scores.of_global)
    baseline = writer.tally(scores.of_baseline) if scores.of_baseline else None
    form = _ScoresForm(of_global=shared, of_personal=own, of_baseline=baseline)
    return writer.vector, form.model_dump_json(exclude_defaults=True)


def scores_from_vector(total: Tensor, form: str) -> Scores:
    """Raises `ValueError` if `total` is no sum of scores."""
    reader, forms = Reader(total), _ScoresForm.model_validate_json(form)
    samples = int(reader.counts(1)[0])
    require(0 < samples < 2**31, "it has no samples, or too many")

    def read(form: _ScoreForm | None) -> Score | None:
        if form is None:
            return None
        loss, accuracy = reader.mean(samples), reader.mean(samples)
        tally, means = (reader.tally(f, samples) if f else None for f in (form.tally, form.means))
        require(0 <= (accuracy or 0) <= 1, "its accuracy is no share")
        own = means if isinstance(means, MeanTally) else None
        return Score(float("nan") if loss is None else loss, accuracy, tally, own)

    shared, own = read(forms.of_global), read(forms.of_personal)
    baseline = reader.tally(forms.of_baseline, samples) if forms.of_baseline else None
    return Scores(samples=samples, of_global=shared, of_personal=own, of_baseline=baseline)
