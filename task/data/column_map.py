"""A site's own names, spellings and units for the federation's columns."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from task.common import DataError, column_key
from task.common.names import value_key
from task.data.spec import FrozenModel

MAP_FILE = "columns.toml"


def _by_key(values: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for old, new in values.items():
        if found.setdefault(value_key(old), new) != new:
            raise ValueError(f"{old} is listed twice, as case does not matter")
    return found


class ColumnRule(FrozenModel):
    """A cell is looked up in `values` first. A number then becomes x * multiply + add."""

    model_config = ConfigDict(coerce_numbers_to_str=True, validate_by_name=True)

    source: Annotated[str, AfterValidator(column_key)] = Field("", validation_alias="from")
    values: Annotated[dict[str, str], AfterValidator(_by_key)] = Field(default_factory=dict)
    multiply: float = 1.0
    add: float = 0.0

    @property
    def converts(self) -> bool:
        return (self.multiply, self.add) != (1, 0)


def read_column_map(path: Path, *, alone: bool = False) -> dict[str, ColumnRule]:
    """Return the rules of a TOML file's `[columns]`, by common name.

    With `alone`, the file may hold nothing else but `encoding`.
    """
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        rules = TypeAdapter(dict[str, ColumnRule]).validate_python(content.pop("columns", {}))
    except OSError as error:
        raise _refusal(path, f"it cannot be read: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("columns", *first["loc"])))
        rule = "A column takes from, values, multiply and add"
        raise _refusal(path, f"{place}: {first['msg']}. {rule}") from None
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"it is not valid TOML: {error}") from None
    if alone and content.keys() - {"encoding"}:
        content.pop("encoding", None)
        raise _refusal(path, f"write [columns.NAME], and not {min(content)}")
    by_name = {column_key(name): rule for name, rule in rules.items()}
    if len(by_name) < len(rules):
        raise _refusal(path, "it lists a column twice")
    return by_name


def column_map_beside(table: Path) -> dict[str, ColumnRule]:
    """Return the rules in NAME.columns.toml beside NAME.csv, or else in its folder's own file."""
    path = _file_beside(table)
    return read_column_map(path, alone=True) if path else {}


def encoding_beside(table: Path) -> str | None:
    """Return the `encoding` in the same file, if it has one."""
    path = _file_beside(table)
    if path is None:
        return None
    read_column_map(path, alone=True)  # It refuses a file that is not valid.
    encoding = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("encoding")
    return None if encoding is None else str(encoding)


def _file_beside(table: Path) -> Path | None:
    paths = table.with_suffix(f".{MAP_FILE}"), table.with_name(MAP_FILE)
    return next((path for path in paths if path.exists()), None)


def _refusal(path: Path, problem: str) -> DataError:
    return DataError(f"{path}: {problem}.", public="its mapping of columns is not valid")
