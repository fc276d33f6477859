"""Refuses a folder of images whose subfolders are not its classes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from task.common import DataError, list_few
from task.data.readers.header import usual_labels
from task.data.readers.table_file import TableFile
from task.data.samples import ReadOptions

_STORAGE = re.compile(
    r"train(ing)?|test(ing)?|val(id(ation)?)?|(im(a?ge?)|photo|picture|mask|file|png|jpe?g)s?"
    r"|part|batch|fold|set|data(set)?"
)
"""The words by which folders are named that only store images."""
_LAYOUT = (
    "Each image has to be in a folder that is named for its class: CLASS/image, or "
    "train/CLASS/image beside test/CLASS/image. Move the images so, or load them with a task."
)


class ImageList(NamedTuple):
    """A table with a column that names image files."""

    name: str
    table: TableFile
    column: str
    folders: list[str | None]
    """The class folder of each row's image, where its name tells."""


def check_classes(
    folder: Path, classes: Mapping[str, str], tables: Sequence[str], options: ReadOptions
) -> None:
    """Raise if the images' folders only store them, or if a table gives them other labels.

    Args:
        folder: What the paths are relative to.
        classes: The class that each image's folder would give it, or "" if it is in none.
        tables: The tables among the images.
        options: How the tables are read.
    """
    lists = list(image_lists(folder, classes, tables, options))
    names = sorted(set(classes.values()))
    only_store = not options.label_map and _only_store(names)
    labelling = [each.name for each in lists if only_store or _has_other_labels(each, options)]
    if labelling:
        refuse_lists(folder, labelling)
    if only_store and len(names) > 1:
        problem = "are named as places that store images, and not as classes"
        raise DataError(
            f"{folder}: the folders {list_few(names)} {problem}. {_LAYOUT}",
            public=f"its folders {problem}",
        )


def refuse_lists(folder: Path, names: Sequence[str], advice: str = "") -> NoReturn:
    problem = "and labels for images are not read from a table"
    raise DataError(
        f"{folder}: the images are listed in {list_few(names)}, {problem}. {_LAYOUT}{advice}",
        public=f"its images are listed in a table, {problem}",
    )


def image_lists(
    folder: Path, classes: Mapping[str, str], tables: Sequence[str], options: ReadOptions
) -> Iterator[ImageList]:
    """Yield the tables that name the images, by path or by name, with or without the suffix."""
    places = _by_spelling(classes) if tables else {}
    for name in tables:
        try:
            table = TableFile.read(folder / name, ReadOptions(encoding=options.encoding))
        except DataError:  # A codebook or a note need not be a readable table.
            continue
        for column in table.columns:
            cells = [cell.strip().replace("\\", "/").casefold() for cell in table.texts(column)]
            keys = [cell if cell in places else cell.rpartition("/")[2] for cell in cells]
            named = set(keys) & places.keys()
            if len(named) > min(len(keys), len(classes)) / 2:
                yield ImageList(name, table, column, list(map(places.get, keys)))
                break


def _by_spelling(classes: Mapping[str, str]) -> dict[str, str | None]:
    """Map each way to name an image to its class, or to `None` if several classes have it."""
    places: dict[str, str | None] = {}
    for path, own in classes.items():
        name = path.rpartition("/")[2]
        for key in map(str.casefold, (path, name, name.rpartition(".")[0])):
            places[key] = own if places.get(key, own) == own else None
    return places


def _only_store(names: Sequence[str]) -> bool:
    """Tell whether the names differ in nothing but words for storage, and their numbers."""
    rests = set()
    for name in names:
        words = re.findall(r"[^\W\d_]+|\d+", name.casefold())
        rest = [word for word in words if not _STORAGE.fullmatch(word)]
        rests.add(tuple(word for word in rest if len(rest) == len(words) or word.isalpha()))
    return len(rests) == 1 and (len(names) > 1 or rests == {()})


def _has_other_labels(listed: ImageList, options: ReadOptions) -> bool:
    """Tell whether no column repeats the folders, while one that looks like labels crosses them."""
    others = [name for name in listed.table.columns if name != listed.column]
    label_names = {*usual_labels(options), options.label_column}
    crosses = False
    for name in others:
        values = defaultdict(set)
        for place, cell in zip(listed.folders, listed.table.texts(name), strict=True):
            if place is not None:
                values[place].add(cell)
        different = set().union(*values.values())
        varies = any(len(own) > 1 for own in values.values())
        if not varies and len(different) == len(values) > 1:
            return False
        is_sole = len(others) == 1 and len(different) ** 2 <= len(listed.folders)
        is_storage = all(_STORAGE.fullmatch(value.strip().casefold()) for value in different)
        crosses |= varies and not is_storage and (is_sole or name in label_names)
    return crosses
