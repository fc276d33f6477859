"""Derives one `DataSpec` from each site's summary of its own data."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from task.common.errors import DataError
from task.common.log import log
from task.common.names import list_few, value_key, value_order
from task.data.spec import MAX_CLASSES, Column, DataSpec, FrozenModel
from task.data.tokens import MAX_TOKENS, WORD_FEATURES

LARGEST_AUTO_SIDE = 64

ColumnKind = Literal["numeric", "categorical", "text", "id", "date", "empty"]


class ColumnSummary(FrozenModel):
    name: str
    kind: ColumnKind
    count: NonNegativeInt = 0
    mean: float = 0.0
    variance: NonNegativeFloat = 0.0
    has_missing: bool = False
    counts_rows: bool = False
    categories: tuple[str, ...] = ()


class Summary(FrozenModel):
    """All that a site tells the server about its data, before the run."""

    kind: Literal["images", "arrays", "table", "prepared"]
    classes: tuple[str, ...] = ()
    shape: tuple[PositiveInt, ...] = ()
    """For images: the most channels, and the commonest height and width."""
    columns: tuple[ColumnSummary, ...] = ()
    spec: DataSpec | None = None
    """Given for data that is already encoded."""


def agree(
    summaries: Mapping[str, Summary], *, model: str | None, image_size: int | None
) -> DataSpec:
    """Return what fits every summary, or name those that differ from the most.

    The result does not depend on the holders' names or order.
    """
    if specs := {name: s.spec for name, s in summaries.items() if s.spec}:
        [(spec, _)] = Counter(specs.values()).most_common(1)
        _refuse({name: spec.difference(other) for name, other in specs.items()})
        return spec
    _require_same({name: f"is of the kind {s.kind}" for name, s in summaries.items()})
    classes, every = _classes(list(summaries.values())), list(summaries.values())
    holders = Counter(value_key(name) for summary in every for name in summary.classes)
    apart = [n for n, s in summaries.items() if all(holders[value_key(c)] == 1 for c in s.classes)]
    if apart and len(summaries) > 1:
        log.warning(
            "No other client has any class of %s. Do they name them alike?", list_few(apart)
        )
    if every[0].kind == "table":
        return _table_spec(summaries, classes, model)
    if every[0].kind == "arrays":
        _require_same({name: f"has the shape {s.shape}" for name, s in summaries.items()})
        return DataSpec(kind="arrays", input_shape=every[0].shape, classes=classes)

    sizes = Counter(summary.shape[1:] for summary in every)
    size = min(sizes, key=lambda size: (-sizes[size], size))
    shrink = min(1.0, LARGEST_AUTO_SIDE / max(size))
    size = (image_size,) * 2 if image_size else tuple(max(round(s * shrink), 1) for s in size)
    shape = (max(summary.shape[0] for summary in every), *size)
    return DataSpec(input_shape=shape, classes=classes, pixel_max=255)


def _classes(summaries: Sequence[Summary]) -> tuple[str, ...]:
    spellings = sorted({name for summary in summaries for name in summary.classes})
    classes = sorted({value_key(name): name for name in spellings}.values(), key=value_order)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise DataError(
            f"A run needs from 2 to {MAX_CLASSES} classes, but the data has {len(classes)}: "
            f"{list_few(classes)}."
        )
    return tuple(classes)


def _table_spec(
    summaries: Mapping[str, Summary], classes: tuple[str, ...], model: str | None
) -> DataSpec:
    held = {name: {c.name: c for c in summary.columns} for name, summary in summaries.items()}
    # A column that identifies rows is left out anyway, so a site need not have it.
    ids = {c.name for columns in held.values() for c in columns.values() if c.kind == "id"}
    counters = {c.name for columns in held.values() for c in columns.values() if c.counts_rows}
    ids |= {n for n in counters if all(own[n].counts_rows for own in held.values() if n in own)}
    dates = {c.name for columns in held.values() for c in columns.values() if c.kind == "date"}
    names = {site: frozenset(columns.keys() - ids - dates) for site, columns in held.items()}
    [(usual, _)] = Counter(names.values()).most_common(1)
    _refuse({site: _column_misfit(own, usual) for site, own in names.items()})

    merged = {
        n: _merge({site: columns[n] for site, columns in held.items()}) for n in sorted(usual)
    }
    columns = tuple(column for column in merged.values() if column)
    if ids:
        log.warning(
            "Left out as identifiers: %s. numeric-columns or categorical-columns keeps one.",
            list_few(sorted(ids)),
        )
    if dates:
        log.warning(
            "Left out as dates: %s. To use one, turn it into a number.", list_few(sorted(dates))
        )
    if idle := [name for name, column in merged.items() if column is None]:
        log.warning(
            "Left out, because they are empty or their values do not recur: %s.", list_few(idle)
        )
    if not columns:
        raise DataError("The table has no column to learn from.")

    kinds = {column.kind for column in columns}
    if model == "fasttext" or (model != "mlp" and "text" in kinds and "numeric" not in kinds):
        return DataSpec(kind="tokens", input_shape=(MAX_TOKENS,), classes=classes, columns=columns)
    width = sum(map(feature_count, columns))
    return DataSpec(kind="features", input_shape=(width,), classes=classes, columns=columns)


def feature_count(column: Column) -> int:
    if column.kind == "numeric":
        return 1 + column.flags_missing
    return WORD_FEATURES if column.kind == "text" else len(column.categories)


def _merge(by_site: Mapping[str, ColumnSummary]) -> Column | None:
    parts = {site: part for site, part in by_site.items() if part.kind != "empty"}
    if not parts:
        return None
    name, kinds = next(iter(parts.values())).name, {part.kind for part in parts.values()}
    if "numeric" not in kinds:
        if "text" in kinds:
            return Column(name=name, kind="text")
        categories = sorted({c for part in parts.values() for c in part.categories})
        return (
            Column(name=name, kind="categorical", categories=tuple(categories))
            if any(categories)
            else None
        )

    _require_same(
        {
            s: f"has {'numbers' if p.kind == 'numeric' else 'words'} in the column {name}"
            for s, p in parts.items()
        },
        advice=" If it holds categories, list it in categorical-columns.",
    )
    count = max(sum(part.count for part in parts.values()), 1)
    mean = math.fsum(part.count * part.mean for part in parts.values()) / count
    spread = math.fsum(p.count * (p.variance + (p.mean - mean) ** 2) for p in parts.values())
    scale = math.sqrt(spread / count)
    return Column(
        name=name,
        kind="numeric",
        mean=mean,
        scale=scale if scale > 1e-12 * abs(mean) else 1.0,  # A constant has only rounding errors.
        flags_missing=len(parts) < len(by_site) or any(p.has_missing for p in parts.values()),
    )


def _column_misfit(own: frozenset[str], usual: frozenset[str]) -> str | None:
    lacking, extra = sorted(usual - own), sorted(own - usual)
    problems = [f"it lacks the columns {list_few(lacking)}"] if lacking else []
    problems += [f"it alone has the columns {list_few(extra)}"] if extra else []
    return ", and ".join(problems) + " (ignore-columns leaves a column out)" if problems else None


def _require_same(facts: Mapping[str, str], advice: str = "") -> None:
    [(usual, _)] = Counter(facts.values()).most_common(1)
    example = next(name for name, fact in facts.items() if fact == usual)
    odd = {
        name: f"it {fact}, but that of {example} {usual}"
        for name, fact in facts.items()
        if fact != usual
    }
    _refuse(odd, advice)


def _refuse(misfits: Mapping[str, str | None], advice: str = "") -> None:
    lines = [
        f"The data of {name} does not fit: {why}.{advice}" for name, why in misfits.items() if why
    ]
    if lines:
        raise DataError("\n".join(lines[:10]))
