"""Derives one `DataSpec` from each site's summary of its own data."""

import math
from collections.abc import Mapping
from statistics import mode
from typing import Any

from task.common import DataError, SettingsError, log, suggestion
from task.common.names import list_few, value_key, value_order
from task.common.plugins import is_pretrained
from task.data.image_form import agree_on_images
from task.data.spec import MAX_CLASSES, MOST_LISTED, Column, DataSpec
from task.data.summary import FEWEST_ROWS, ColumnSummary
from task.data.summary import Summary as Summary
from task.data.tokens import MAX_TOKENS, WORD_FEATURES

_WORDS_AND_NUMBERS = (
    " If they are codes for the same thing, such as M and F for 1 and 0, translate them at the "
    "site, with `values` under [columns.NAME] in its site.toml, or in TABLE.columns.toml beside "
    "its table. If the words are limits such as <0.1, list the column in numeric-columns."
)
_MANY_VALUES = (
    "These columns have so many values that they could name people or places, so the values are "
    "withheld: %s. categorical-columns keeps one, or at a site its allowed-columns."
)
_OTHER_COLUMNS = (
    " (a site's [columns] can rename a column, its allowed-columns may withhold one, "
    "ignore-columns leaves one out, and absent-columns = missing lets a site do without one)"
)


def agree(
    summaries: Mapping[str, Summary],
    *,
    model: str | None,
    image_size: int | None,
    positive_class: str | None = None,
    may_lack_columns: bool = False,
) -> DataSpec:
    """Return what fits every summary, or name those that differ from the majority.

    The result does not depend on the holders' names or order.
    """
    specs = {n: _with_positive(s.spec, positive_class) for n, s in summaries.items() if s.spec}
    if specs:
        usual = mode(specs.values())
        _refuse({site: usual.difference(spec) for site, spec in specs.items()})
        return usual
    _require_same({site: f"is of the kind {s.kind}" for site, s in summaries.items()})
    if may_lack_columns:
        summaries = _with_every_column(summaries)
    spec = DataSpec(**_goal(summaries), **_inputs(summaries, model, image_size))
    return _with_positive(spec, positive_class)


def _with_every_column(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    names = {column.name for summary in summaries.values() for column in summary.columns}
    filled = {}
    for site, summary in summaries.items():
        lacking = names - {column.name for column in summary.columns}
        # An absent column must not keep a row counter from being seen as one.
        empty = (ColumnSummary(name=name, kind="empty", counts_rows=True) for name in lacking)
        filled[site] = summary.model_copy(update={"columns": (*summary.columns, *empty)})
    return filled


def _inputs(
    summaries: Mapping[str, Summary], model: str | None, image_size: int | None
) -> dict[str, Any]:
    first = next(iter(summaries.values()))
    if first.kind == "table":
        return _table_inputs(summaries, model)
    if first.kind == "arrays":
        _require_same({site: f"has the shape {s.shape}" for site, s in summaries.items()})
        return {"kind": "arrays", "input_shape": first.shape}

    shapes, pixels = zip(*((s.shape, s.pixels) for s in summaries.values()), strict=True)
    return dict(agree_on_images(shapes, pixels, image_size))


def _goal(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    readings = {site: f"has labels that are read as {s.objective}" for site, s in summaries.items()}
    _require_same(readings, advice=" Set objective to say which is meant.")
    objective = next(iter(summaries.values())).objective
    if objective == "regression":
        return {"objective": objective, "classes": (), "target": _target(summaries)}
    if objective == "survival":
        if not any(summary.has_events for summary in summaries.values()):
            raise DataError("No training row has an event. Check label-column and positive-class.")
        return {"objective": objective, "classes": ()}
    fewest = 2 if objective == "classes" else 1
    return {"objective": objective, "classes": _classes(summaries, fewest)}


def _target(summaries: Mapping[str, Summary]) -> Column:
    parts = {site: s.target for site, s in summaries.items() if s.target and s.target.count}
    # A site may call its label column otherwise.
    target = _merge(mode(sorted(part.name for part in parts.values())), parts) if parts else None
    if target is None or target.kind != "numeric":
        raise DataError(f"Regression needs a client with {FEWEST_ROWS} training rows at least.")
    return target


def _with_positive(spec: DataSpec, positive_class: str | None) -> DataSpec:
    if positive_class is None or spec.objective == "survival":  # There, it has named the event.
        return spec
    if spec.objective != "classes":
        raise SettingsError(f"positive-class would be ignored: the objective is {spec.objective}.")
    names, key = {value_key(name): name for name in spec.classes}, value_key(positive_class)
    if key not in names:
        raise SettingsError(
            f"positive-class is {positive_class!r}, which is no class.{suggestion(key, names)} "
            f"The classes are {list_few(spec.classes, 20)}."
        )
    return spec.model_copy(update={"positive_class": names[key]})


def _classes(summaries: Mapping[str, Summary], fewest: int) -> tuple[str, ...]:
    spellings = sorted(name for summary in summaries.values() for name in summary.classes)
    classes = sorted({value_key(name): name for name in spellings}.values(), key=value_order)
    if not fewest <= len(classes) <= MAX_CLASSES:
        found = f"the data has {len(classes)}: {list_few(classes)}"
        raise DataError(f"A run needs from {fewest} to {MAX_CLASSES} classes, but {found}.")
    return tuple(classes)


def _columns(summaries: Mapping[str, Summary]) -> tuple[Column, ...]:
    by_name: dict[str, dict[str, ColumnSummary]] = {}
    for site, summary in summaries.items():
        for column in summary.columns:
            by_name.setdefault(column.name, {})[site] = column
    kinds = {name: {part.kind for part in by_name[name].values()} for name in sorted(by_name)}
    counters = {name for name in kinds if all(part.counts_rows for part in by_name[name].values())}
    ids = [name for name in kinds if "id" in kinds[name] or name in counters]
    dates = [name for name in kinds if "date" in kinds[name]]
    withheld = {name for name in kinds if all(part.is_withheld for part in by_name[name].values())}
    # These are left out anyway, so a site need not have them.
    used = by_name.keys() - {*ids, *dates, *withheld}
    names = {site: frozenset(n for n in used if site in by_name[n]) for site in summaries}
    usual = mode(names.values())
    _refuse({site: _column_difference(own, usual) for site, own in names.items()})

    merged = {name: _merge(name, by_name[name]) for name in sorted(usual)}
    in_part = {n for n in merged if any(part.is_withheld for part in by_name[n].values())}
    many = sorted(withheld | in_part)
    empty = [name for name, column in merged.items() if column is None and name not in many]
    for left_out, message in (
        (ids, "Left out as identifiers: %s. numeric-, categorical- or text-columns keeps one."),
        (many, _MANY_VALUES),
        (dates, "Left out as dates: %s. numeric-columns keeps one that is written as a number."),
        (empty, "Left out, because they are empty or their values do not recur: %s."),
    ):
        if left_out:
            log.warning(message, list_few(left_out, MOST_LISTED))
    return tuple(column for column in merged.values() if column)


def _table_inputs(summaries: Mapping[str, Summary], model: str | None) -> dict[str, Any]:
    columns = _columns(summaries)
    if not columns:
        advice = "A site's free text is an input only if text-columns names it."
        if all(summary.people_by and not summary.rows for summary in summaries.values()):
            advice = (
                "Too few people are left to train on. If the column that groups the rows does not "
                "stand for people, set group-column to none."
            )
        raise DataError(f"The table has no column to learn from. {advice}")
    kinds = {column.kind for column in columns}
    reads_words = is_pretrained(model or "") or "numeric" not in kinds
    if model == "fasttext" or (model not in ("mlp", "linear") and "text" in kinds and reads_words):
        return {"kind": "tokens", "input_shape": (MAX_TOKENS,), "columns": columns}
    width = sum(map(feature_count, columns))
    return {"kind": "features", "input_shape": (width,), "columns": columns}


def feature_count(column: Column) -> int:
    if column.kind == "numeric":
        return 1 + column.flags_missing
    return WORD_FEATURES if column.kind == "text" else len(column.categories)


def _merge(name: str, by_site: Mapping[str, ColumnSummary]) -> Column | None:
    """Combine the sites' summaries of one column. Return `None` if it has nothing to learn from."""
    parts = [part for part in by_site.values() if part.kind != "empty"]
    kinds = {part.kind for part in parts}
    if "numeric" not in kinds:
        if "text" in kinds:
            return Column(name=name, kind="text")
        values = tuple(sorted({value for part in parts for value in part.categories}))
        return Column(name=name, kind="categorical", categories=values) if any(values) else None

    content = {"numeric": "numbers", "categorical": "words", "text": "words"}
    held = {site: content[part.kind] for site, part in by_site.items() if part.kind != "empty"}
    facts = {site: f"has {held[site]} in the column {name}" for site in held}
    _require_same(facts, advice=_WORDS_AND_NUMBERS)
    count = max(sum(part.count for part in parts), 1)
    mean = math.fsum(part.count * part.mean for part in parts) / count
    squares = math.fsum(part.count * (part.variance + (part.mean - mean) ** 2) for part in parts)
    deviation = math.sqrt(squares / count)
    # A constant column deviates by rounding errors only, which must not be scaled up.
    scale = deviation if deviation > 1e-12 * abs(mean) else 1.0
    has_missing = any(part.kind == "empty" or part.has_missing for part in by_site.values())
    return Column(name=name, kind="numeric", mean=mean, scale=scale, flags_missing=has_missing)


def _column_difference(own: frozenset[str], usual: frozenset[str]) -> str | None:
    problems = []
    if usual - own:
        problems.append(f"it lacks the columns {list_few(sorted(usual - own))}")
    if own - usual:
        problems.append(f"it alone has the columns {list_few(sorted(own - usual))}")
    return ", and ".join(problems) + _OTHER_COLUMNS if problems else None


def _require_same(facts: Mapping[str, str], advice: str = "") -> None:
    """Refuse the sites whose fact, such as "has the shape (2, 3)", is not the commonest."""
    usual = mode(facts.values())
    example = next(site for site in facts if facts[site] == usual)
    odd = [site for site in facts if facts[site] != usual]
    _refuse({site: f"it {facts[site]}, but that of {example} {usual}" for site in odd}, advice)


def _refuse(reasons: Mapping[str, str | None], advice: str = "") -> None:
    unfit = [f"{site} does not fit: {reason}" for site, reason in reasons.items() if reason]
    if unfit:
        raise DataError("\n".join(f"The data of {line}.{advice}" for line in unfit[:10]))
