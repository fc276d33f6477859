"""Compares each column of a table among the sites."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from statistics import mode
from typing import Literal

from task.common import list_few
from task.data.checks.findings import Cell, Finding, at_sites, percent
from task.data.spec import DataSpec
from task.data.summary import ColumnSummary, Summary

Parts = Mapping[str, ColumnSummary]

_MOSTLY = 0.5
# Nothing is read into fewer rows than this, nor into the lack of fewer than this were expected.
_ENOUGH = 10


def column_findings(spec: DataSpec, sites: Mapping[str, Summary]) -> Iterator[Finding]:
    """Yield disagreements first, and then what is missing, from the most to the least."""
    columns = _by_column(spec, sites)
    rows = {site: summary.rows for site, summary in sites.items()}
    for name, parts in columns.items():
        numbers = {s: p for s, p in parts.items() if p.kind == "numeric" and p.count >= _ENOUGH}
        yield from _constant_numbers(name, numbers, sites)
        if not any(part.codes for part in parts.values()):  # They would distort the scale.
            yield from _scales(name, {s: p for s, p in numbers.items() if not _is_constant(p)})
        yield from _categories(name, {s: p for s, p in parts.items() if p.common}, rows)
    yield from _missing(columns, sites)


def encoding_findings(spec: DataSpec, sites: Mapping[str, Summary]) -> Iterator[Finding]:
    """Yield the columns whose scale or categories are not those that the run encodes."""
    columns = _by_column(spec, sites)
    for column in (*spec.columns, *filter(None, [spec.target])):
        name = column.name
        usual = ColumnSummary(
            name=name, kind="numeric", count=10**9, mean=column.mean, variance=column.scale**2
        )
        for site, part in columns.get(name, {}).items():
            own = theirs = ""
            # A scale of exactly 1 stands for a constant, or for a scale that is not known.
            if part.kind == column.kind == "numeric" and column.scale != 1:
                if part.count >= _ENOUGH and not part.codes and _misfits(part, usual):
                    own, theirs = _spread(part), _spread(usual)
            elif (
                part.common and column.categories and not {*part.categories} & {*column.categories}
            ):
                own, theirs = _quoted(list(part.common)), _quoted(list(column.categories[:8]))
            if own:
                text = (
                    f"{name} is {own} at {site}, but {theirs} in the run's encoding. Convert it "
                    f"with `multiply` or `values` {_in_map(name)}."
                )
                yield Finding(topic="encoding", column=name, text=text, level="stop")


def _in_map(name: str) -> str:
    key = name if re.fullmatch(r"[a-z0-9]+", name) else json.dumps(name, ensure_ascii=False)
    return f"under [columns.{key}] in its site.toml, or in TABLE.columns.toml beside its table"


def _misfits(part: ColumnSummary, usual: ColumnSummary) -> bool:
    if _is_constant(part):
        return _should_vary(part, usual) and not _is_flag_value(part, usual)
    return _disagree(part, usual)


def _is_flag_value(constant: ColumnSummary, usual: ColumnSummary) -> bool:
    """Whether the column is a flag, of which a site may well have only one value."""
    lower = _lower_code(usual)
    return lower is not None and constant.mean in (lower, lower + 1)


def overview(spec: DataSpec, sites: Mapping[str, Summary]) -> dict[str, dict[str, Cell]]:
    def cell(part: ColumnSummary | None) -> Cell:
        if part is None:
            return Cell(missing=None)
        content = _spread(part) if part.kind == "numeric" else list_few(part.categories, 6)
        return Cell(missing=_missing_share(part), content=content)

    columns = _by_column(spec, sites)
    return {
        name: {site: cell(parts.get(site)) for site in sites} for name, parts in columns.items()
    }


def _by_column(spec: DataSpec, sites: Mapping[str, Summary]) -> dict[str, Parts]:
    found: dict[str, dict[str, ColumnSummary]] = {column.name: {} for column in spec.columns}
    for site, summary in sites.items():
        for part in summary.columns:
            if part.name in found:
                found[part.name][site] = part
        if spec.target and summary.target:
            found.setdefault(spec.target.name, {})[site] = summary.target
    return {name: parts for name, parts in found.items() if parts}


def _deviation(part: ColumnSummary) -> float:
    return math.sqrt(part.variance)


def _is_constant(part: ColumnSummary) -> bool:
    return _deviation(part) <= 1e-12 * abs(part.mean)


def _spread(part: ColumnSummary) -> str:
    mean, deviation = (float(f"{number:.3g}") for number in (part.mean, _deviation(part)))
    return f"{part.mean:g}" if _is_constant(part) else f"{mean:,.12g} ± {deviation:,.12g}"


def _typical(parts: Parts) -> str:
    """Name the site with the median mean. Of two in the middle, it is the larger."""
    ordered = sorted(parts, key=lambda site: parts[site].mean)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    return max(middle, key=lambda site: parts[site].count)


def _constant_numbers(name: str, parts: Parts, sites: Mapping[str, Summary]) -> Iterator[Finding]:
    constant = {site: part for site, part in parts.items() if _is_constant(part)}
    varying = {site: part for site, part in parts.items() if site not in constant}
    if not constant:
        return
    if varying:
        usual = varying[_typical(varying)]
        odd = {site: part for site, part in constant.items() if _should_vary(part, usual)}
        if odd:
            places = list_few([f"{_spread(part)} in every row at {s}" for s, part in odd.items()])
            text = (
                f"{name} is {places}, but {_spread(usual)} at {_typical(varying)}. If that stands "
                'for not measured, add it to missing-values, or map it to "" with `values` '
                f"{_in_map(name)}."
            )
            is_flag = all(_is_flag_value(part, usual) for part in odd.values())
            level: Literal["detail", "stop"] = "detail" if is_flag else "stop"
            yield Finding(topic="constant", column=name, text=text, level=level)
        return
    values = {part.mean for part in constant.values()}
    what = f"is {values.pop():g} in every row" if len(values) == 1 else "has one value"
    text = f"{name} {what}{at_sites(constant, sites)}."
    yield Finding(topic="constant", column=name, text=text, level="detail")


def _should_vary(part: ColumnSummary, usual: ColumnSummary) -> bool:
    """A flag or a small count can be constant by chance. Cantelli's bound says how likely."""
    gap = (part.mean - usual.mean) ** 2
    return abs(part.mean) > 2 or part.count * gap / (gap + usual.variance) >= _ENOUGH


def _scales(name: str, parts: Parts) -> Iterator[Finding]:
    if len(parts) < 2:
        return
    typical = _typical(parts)
    odd = [site for site, part in parts.items() if _disagree(part, parts[typical])]
    if odd:
        places = list_few([f"{_spread(parts[site])} at {site}" for site in odd])
        text = (
            f"{name} is {places}, but {_spread(parts[typical])} at {typical}. If the unit or the "
            f"coding differs, convert it with `multiply` or `values` {_in_map(name)}."
        )
        yield Finding(topic="scale", column=name, text=text, level="stop")


def _disagree(one: ColumnSummary, other: ColumnSummary) -> bool:
    gap = abs(one.mean - other.mean)
    narrow, wide = sorted(map(_deviation, (one, other)))
    codes = _lower_code(one), _lower_code(other)
    if None not in codes:  # A flag's mean and deviation can differ by any factor.
        return codes[0] != codes[1]
    if gap > 1.5 * (narrow + wide):  # They hardly overlap.
        return True
    if codes != (None, None):
        return False
    # Skewed amounts overlap in any unit, which scales their mean and their deviation alike.
    small, large = sorted((abs(one.mean), abs(other.mean)))
    error = math.sqrt(one.variance / one.count + other.variance / other.count)
    is_scaled = wide > 5 * narrow and large > 5 * small and gap > 4 * error
    # A small factor, as from kilograms to pounds, shows in being the same for both.
    is_in_step = 1 / 1.4 * large * narrow < small * wide < 1.4 * large * narrow
    is_doubled = is_in_step and large > 1.9 * small and gap > max(narrow + wide, 6 * error)
    return is_scaled or is_doubled or (wide > 50 * narrow and large > 5 * small)


def _lower_code(part: ColumnSummary) -> int | None:
    """Return n, if the mean and the variance are those of a column of only n and n + 1."""
    lower = math.floor(part.mean)
    share = part.mean - lower
    return lower if math.isclose(part.variance, share * (1 - share), rel_tol=1e-6) else None


def _categories(name: str, parts: Parts, rows: Mapping[str, int]) -> Iterator[Finding]:
    # A column with one value at every site describes the site, as its name or its type does.
    if len(parts) < 2 or all(len(part.categories) == 1 for part in parts.values()):
        return
    by_size = sorted(parts, key=lambda site: -rows[site])
    usual = mode(parts[site].categories for site in by_size)
    typical = next(site for site in by_size if parts[site].categories == usual)

    def lacked(site: str, other: str) -> list[str]:
        """Return the other site's common categories, of which this one has none."""
        own, theirs = parts[site], parts[other].common
        known = rows[site] * (1 - own.missing)
        return [c for c in theirs if c not in own.categories and theirs[c] * known >= _ENOUGH]

    short = [site for site in parts if lacked(site, typical)]
    spelled = [site for site in short if lacked(typical, site)]
    if spelled:
        places = list_few([f"{_quoted(lacked(typical, site))} at {site}" for site in spelled])
        text = (
            f"{name} is {places}, but {_quoted(lacked(spelled[0], typical))} at {typical}. If "
            f"these mean the same, translate them with `values` {_in_map(name)}."
        )
        yield Finding(topic="categories", column=name, text=text, level="stop")
    varied = max(by_size, key=lambda site: len(parts[site].common))
    alone = [s for s in parts if len(parts[s].categories) == 1 and s not in spelled]
    constant = [site for site in alone if len(parts[varied].common) > 1 and lacked(site, varied)]
    if constant:
        places = list_few([f"{_quoted(list(parts[site].common))} at {site}" for site in constant])
        text = f"In all or nearly all rows, {name} is {places}, though it varies at {varied}."
        yield Finding(topic="constant", column=name, text=text)


def _quoted(categories: list[str]) -> str:
    return " or ".join(f"“{category}”" for category in categories)


def _missing_share(part: ColumnSummary) -> float:
    return 1.0 if part.kind == "empty" else part.missing


def _missing(columns: Mapping[str, Parts], sites: Mapping[str, Summary]) -> Iterator[Finding]:
    # A site of a few rows reports every column as empty.
    large = [site for site, summary in sites.items() if summary.rows >= _ENOUGH]
    shares = {
        name: {site: _missing_share(parts[site]) for site in large if site in parts}
        for name, parts in columns.items()
    }
    worst = {name: max(own.values(), default=0) for name, own in shares.items()}
    for name, parts in columns.items():
        absent = [site for site in sites if site not in parts]
        if absent:
            text = f"{name} is absent{at_sites(absent, sites)}, and counts as missing there."
            yield Finding(topic="absent", column=name, text=text)
    some = []
    for name in sorted(shares, key=lambda name: (-worst[name], -sum(shares[name].values()))):
        if worst[name] >= _MOSTLY:
            mostly = sorted(shares[name].items(), key=lambda item: -item[1])
            places = [
                f"{percent(share)}{' of the' * (share < 1)} rows{at_sites([site], sites)}"
                for site, share in mostly
                if share >= _MOSTLY
            ]
            text = f"{name} is missing in {list_few(places)}. To leave it out, use ignore-columns."
            yield Finding(topic="missing", column=name, text=text)
        elif worst[name] or any(part.has_missing for part in columns[name].values()):
            some.append(f"{name} ({percent(worst[name])})")
    if some:
        opening = f"Partly missing{', at the site that lacks most' * (len(sites) > 1)}:"
        text, brief = (f"{opening} {list_few(some, most)}." for most in (len(some), 8))
        yield Finding(topic="missing", text=text, brief=brief, level="note")
