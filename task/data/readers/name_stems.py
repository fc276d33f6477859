"""Finds the images of one patient by the stem that their files' names share.

`P001_slice3.png` and `P001/3.png` have the stem `P001`. `cat_17.png` and `IMG_0017.png` have none,
because what recurs in them is the class or the camera.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from task.common import Tensor

Parts = tuple[str, ...]
Group = list[int]

_FEWEST_STEMS = 5
"""Fewer different values in one place of the names are usually scanners, views or sources."""
_MOST_MIXING = 0.2
_WORD = r"[^\W_]+"
_DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d"
_TIME = r"(?:[-_ t]| at )?[0-2]?\d[-_.:]?[0-5]\d[-_.:]?[0-5]\d"
_PART = re.compile(rf"{_DATE}(?:{_TIME})?(?![^\W_])|{_WORD}")
_JOINED = re.compile(r"([^\W\d_]*\d+)([^\W\d_]+\d*)")  # Such as p001slice3, or 16left.
_NUMBERED = re.compile(r"[^\W\d_]{3,}\d{1,2}")  # Such as smith3.


def groups_by_stem(
    names: Sequence[str], classes: Sequence[str], is_test: Sequence[bool] = ()
) -> Tensor | None:
    """Number each file's group, or return `None` if no stem recurs.

    Args:
        names: Each file's path below its class's folder.
        classes: Each file's class.
        is_test: Whether each file is in a test folder, if there is one.
    """
    parts, labels = _parts_of(names, classes), _Classes(classes)
    groups = _from_either_end(parts, labels, words=True)
    if any(is_test) and any(len({is_test[row] for row in group}) > 1 for group in groups):
        # A word that a given test set shares is a breed or a subtype, far more often than a name.
        groups = _from_either_end(parts, labels, words=False)
    if not groups:
        return None
    first_rows = np.arange(len(names))
    for group in groups:
        first_rows[group] = group[0]
    return np.unique(first_rows, return_inverse=True)[1]


class _Classes:
    """Compares groups of files with their classes."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._sizes = classes, Counter(classes)

    def follow(self, groups: Sequence[Group]) -> bool:
        """Tell whether the files of one group have one class far more often than by chance."""
        total = sum(map(len, groups))
        within = sum(len(group) * _mixing(self._counts(group)) for group in groups)
        return bool(groups) and within <= _MOST_MIXING * total * _mixing(self._sizes)

    def typical_share(self, groups: Iterable[Group]) -> float:
        """Return the share of a file's class that is in the file's group, on average."""
        counts = [item for group in groups for item in self._counts(group).items()]
        shares = sum(count * count / self._sizes[name] for name, count in counts)
        return shares / sum(count for _, count in counts)

    def _counts(self, group: Group) -> Counter[str]:
        return Counter(self._classes[row] for row in group)


def _mixing(counts: Counter[str]) -> float:
    """Return the chance that two different files have different classes."""
    total = counts.total()
    return 1 - sum(n * (n - 1) for n in counts.values()) / max(total * (total - 1), 1)


def _from_either_end(parts: Sequence[Parts], labels: _Classes, *, words: bool) -> list[Group]:
    """A name may begin with a slice or a count. The patient is then what the label follows."""
    groups = _groups(parts, labels, words)
    if labels.follow(groups):
        # A view or a visit, as in pre_P001_3 and post_P001_3, would cut a patient in two.
        wider = _groups([own[1:] for own in parts], labels, words=False)
        joins_more = sum(len(own) - 1 for own in wider) > sum(len(own) - 1 for own in groups)
        return wider if joins_more and labels.follow(wider) else groups
    for way in (slice(None, None, -1), slice(1, None), slice(2, None)):
        others = _groups([own[way] for own in parts], labels, words)
        if labels.follow(others):
            return others
    return groups


def _groups(parts: Sequence[Parts], labels: _Classes, words: bool) -> list[Group]:
    """Group the files by the shortest beginning of their names that tells many of them apart."""
    groups: list[Group] = []
    waiting = [(list(range(len(parts))), 0)]
    while waiting:
        rows, depth = waiting.pop()
        by_part = defaultdict(list)
        for row in rows:
            if depth < len(parts[row]):
                by_part[parts[row][depth]].append(row)
        # Equal names in different folders only show that each folder counts from 1.
        shared = [own for own in by_part.values() if any(parts[r] != parts[own[0]] for r in own)]
        if shared and _are_stems(by_part, shared, labels, words):
            groups += shared
        else:
            waiting += ((own, depth + 1) for own in shared)
    return groups


def _are_stems(
    by_part: Mapping[str, Group], shared: Sequence[Group], labels: _Classes, words: bool
) -> bool:
    """Tell whether the values in one place of the names stand for people: numbers, or `words`."""
    sizes = {part: len(own) for part, own in by_part.items()}
    total, are_many = sum(sizes.values()), len(sizes) >= _FEWEST_STEMS
    if sum(size for part, size in sizes.items() if re.search(r"\d", part)) > 0.9 * total:
        are_enough = are_many or (len(sizes) > 1 and labels.follow(shared))
        return are_enough and labels.typical_share(by_part.values()) <= 1 / 2
    are_small = max(sizes.values()) <= total / 4
    return words and are_many and are_small and labels.typical_share(by_part.values()) <= 1 / 3


def _parts_of(names: Sequence[str], classes: Sequence[str]) -> list[Parts]:
    """Split each name into its folders and its words, without its suffix and its class's name."""

    @cache
    def words_of(name: str) -> set[str]:
        return set(filter(str.isalpha, re.findall(_WORD, name.casefold())))

    found = []
    for name, own_class in zip(names, classes, strict=True):
        *folders, file = name.rpartition(".")[0].casefold().split("/")
        words = (word for word in _PART.findall(file) if word not in words_of(own_class))
        found.append(tuple(map(sys.intern, (*folders, *words))))
    # Some random hexadecimal names look joined too, so it has to be the rule.
    if sum(bool(own and _JOINED.fullmatch(own[-1])) for own in found) > 0.9 * len(found):
        return list(map(_with_last_split, found))
    if all(len(own) == 1 and _NUMBERED.fullmatch(own[0]) for own in found):
        return [tuple(re.findall(r"\D+|\d+", own[0])) for own in found]
    return _with_usual_split(found)


def _with_usual_split(found: Sequence[Parts]) -> list[Parts]:
    """Split words such as patient7slice3axial after their numbers, if many are built that way."""
    shapes = {word: re.sub(r"\d+", "0", word) for own in found for word in own}
    counts = Counter(shapes[word] for own in found for word in own)
    pieces = {
        word: re.findall(r"\D*\d+|\D+", word)
        for word, shape in shapes.items()
        if counts[shape] > len(found) / 2 and re.search(r"0[^\W\d_]{2}", shape)
    }
    return [tuple(piece for word in own for piece in pieces.get(word, [word])) for own in found]


def _with_last_split(parts: Parts) -> Parts:
    joined = _JOINED.fullmatch(parts[-1]) if parts else None
    return (*parts[:-1], *joined.groups()) if joined else parts
