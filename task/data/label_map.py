"""Gives labels the new names of the setting `label-map`."""

from collections.abc import Mapping, Sequence

from task.common import DataError, log
from task.common.names import list_few, tidy, value_key


def rename(texts: Sequence[str], renames: Mapping[str, str], *, quiet: bool = False) -> list[str]:
    """Look each text up as it is spelled, and then by its `value_key`. The others stay."""
    _check_new_names(renames)
    exact = {tidy(old): new for old, new in renames.items()}
    alike: dict[str, set[str]] = {}
    for old, new in exact.items():
        alike.setdefault(value_key(old), set()).add(new)

    def new_name(text: str) -> str:
        if tidy(text) in exact:
            return exact[tidy(text)]
        found = alike.get(value_key(text), {text})
        if len(found) > 1:
            raise DataError(
                f"By label-map, the label {text!r} could become {' or '.join(sorted(found))}. "
                "List it as it is spelled.",
                public="label-map does not list one of its labels as it is spelled",
            )
        return min(found)

    present = set(map(tidy, texts))
    listed = {value_key(old): old for old in exact if old in present}
    merged = sorted(
        f"{text!r} is {listed[value_key(text)]!r}"
        for text in present - exact.keys()
        if value_key(text) in listed
    )
    names = [new_name(text) for text in texts]
    if merged and not quiet:
        log.warning("For label-map, %s. List each to keep them apart.", list_few(merged))
    if not quiet and alike.keys().isdisjoint(map(value_key, present)):
        log.warning("label-map names none of the labels %s.", list_few(sorted(present)))
    return names


def _check_new_names(renames: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for name in map(tidy, renames.values()):
        first = spellings.setdefault(value_key(name), name)
        if first != name:
            problem = (
                f"label-map gives the names {first!r} and {name!r}, which count as one. Spell them "
                "alike, or choose names that differ in more than case, as in A=upper,a=lower"
            )
            raise DataError(f"{problem}.", public=problem)
