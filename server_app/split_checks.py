"""Checks a simulation's data as the server checks the sites', and the split that was made of it."""

from collections.abc import Iterator, Mapping

import numpy as np

from server_app.run.caveats import INVENTED, invented_clients_note, is_skewed
from server_app.shares import Share, split_of
from strategies.run_settings import RunSettings
from task.data.checks import MOST_COMPARED, Checks, Finding, check_data
from task.data.disclosure import held_out_facts, summary_of
from task.data.named.catalog import DATASETS
from task.data.samples import Samples
from task.data.spec import DataSpec
from task.data.summary import Summary


def summarise(
    holders: Mapping[str, Samples], shares: Mapping[str, Share], settings: RunSettings
) -> dict[str, Summary]:
    summaries, options = {}, settings.reading.options()
    for holder, samples in holders.items():
        own = [shares[holder]] if len(holders) > 1 and holder in shares else shares.values()
        parts = [share.rows[:2] for share in own if share.holder == holder]
        train, test = map(np.concatenate, zip(*parts, strict=True))
        summaries[holder] = summary_of(samples, train, test, options)
    return summaries


def check_split(
    holders: Mapping[str, Samples],
    summaries: Mapping[str, Summary],
    shares: Mapping[str, Share],
    settings: RunSettings,
    spec: DataSpec,
) -> Checks:
    [(holder, samples), *_] = holders.items()
    sites = None
    own: list[Finding] = []
    if samples.owners and len(holders) == 1:
        if len(shares) <= MOST_COMPARED:
            sites = _by_owner(samples, summaries[holder], shares, settings)
    elif split_of(settings).dataset not in DATASETS:
        own += _invented(samples, shares, settings, spec)
    checks = check_data(spec, summaries, settings.reading.options(), sites)
    return checks.model_copy(update={"findings": own + checks.findings})


def _by_owner(
    samples: Samples, whole: Summary, shares: Mapping[str, Share], settings: RunSettings
) -> dict[str, Summary]:
    """Return the summaries that the clients in one table would send as sites."""
    columns = samples.columns_of([share.rows.train for share in shares.values()])
    sites, options = {}, settings.reading.options()
    for (client, share), own in zip(shares.items(), columns, strict=True):
        facts = held_out_facts(samples, whole, share.rows.train, share.rows.test, options)
        facts |= {"columns": own, "target": samples.target_of(share.rows.train)}
        sites[client] = whole.model_copy(update=facts)
    return sites


def _invented(
    samples: Samples, shares: Mapping[str, Share], settings: RunSettings, spec: DataSpec
) -> Iterator[Finding]:
    config = settings.flat()
    note = invented_clients_note(config)
    if not is_skewed(config):
        yield from [Finding(topic=INVENTED, text=note, level="note")] if note else []
        return
    advice = "partition = iid deals evenly, and client-column names real clients."
    yield Finding(topic=INVENTED, text=f"{note} {advice}")
    codes = samples.labels.codes
    single = sum(len(np.unique(codes[share.rows.train])) == 1 for share in shares.values())
    if single and spec.objective == "classes":
        text = f"{single} of {len(shares)} clients train on only one class."
        yield Finding(topic="one class", text=text)
