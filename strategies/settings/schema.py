"""Declares settings, checks values against the declarations, and describes them."""

import csv
import io
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from task.common.errors import IgnoredSettingError, SettingsError, suggestion

AUTO = "auto"
Scalar = bool | int | float | str

_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def setting(default: object, help: str, *, auto: str = "", form: str = "", **bounds: Any) -> Any:
    """Declare a setting, within `bounds` such as `ge=0` or `lt=1`. It becomes a flag.

    `auto` says how the value is chosen when none is given, and `form` how text is written.
    """
    extra: Any = {"auto": auto, "form": form}
    return Field(default, description=help, json_schema_extra=extra, **bounds)


def flat_name(field: str) -> str:
    return field.replace("_", "-")


@dataclass(frozen=True)
class Declaration:
    name: str
    default: Scalar
    allowed: str
    help: str
    choices: dict[str, Scalar]
    is_text: bool
    is_switch: bool = False

    @classmethod
    def of(cls, name: str, field: FieldInfo) -> Self:
        extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
        auto, form = str(extra.get("auto", "")), str(extra.get("form", ""))
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        literals = (k for k in (field.annotation, *kinds) if typing.get_origin(k) is Literal)
        choices = {str(k): k for literal in literals for k in typing.get_args(literal)}
        has_default = not (auto or field.is_required() or field.default is None)
        return cls(
            name=flat_name(name),
            default=field.get_default(call_default_factory=True) if has_default else AUTO,
            allowed=form or (f"one of {', '.join(choices)}" if choices else _range(kinds, field)),
            help=f"{field.description} Auto: {auto}" if auto else field.description or "",
            choices=choices,
            is_text=bool(form),
            is_switch=bool in kinds,
        )

    def refuse(self, value: object) -> str:
        hint = suggestion(str(value), self.choices)
        return f"{self.name} must be {self.allowed}; got {value!r}.{hint}"


def _range(kinds: tuple[Any, ...], field: FieldInfo) -> str:
    words = next((words for kind, words in _KINDS.items() if kind in kinds), "text")
    bounds = []
    for key, relation in _BOUNDS.items():
        bounds += [f"{relation} {getattr(r, key):g}" for r in field.metadata if hasattr(r, key)]
    return f"{words}, {' and '.join(bounds)}" if bounds else words


class Section(BaseModel):
    """A group of settings, each with one hyphenated name outside Python."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, alias_generator=flat_name
    )
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Groups of settings of which at most one may be given."""

    @classmethod
    @cache
    def declarations(cls) -> dict[str, Declaration]:
        """Return each setting's range, default and help, by its hyphenated name."""
        declared = (Declaration.of(name, field) for name, field in cls.model_fields.items())
        return {declaration.name: declaration for declaration in declared}

    @classmethod
    def parse(
        cls, values: Mapping[str, object], defaults: Mapping[str, object] | None = None
    ) -> Self:
        """Check `values`, with `defaults` for what they leave open. Refuses an idle value too."""
        section, ignored = cls.read(values, defaults or {})
        for name, reason in ignored.items():
            raise IgnoredSettingError(name, reason)
        return section

    @classmethod
    def read(
        cls, values: Mapping[str, object], defaults: Mapping[str, object]
    ) -> tuple[Self, dict[str, str]]:
        """Like `parse`, but also return the given settings that are idle, each with the reason."""
        declared = cls.declarations()
        given = {flat_name(name): value for name, value in values.items()}
        for name in given:
            if name not in declared:
                raise SettingsError(f"Unknown setting {name}.{suggestion(name, declared)}")
        given = {name: value for name, value in given.items() if value not in (AUTO, None)}
        merged = {name: value for name, value in defaults.items() if name in declared}
        for group in cls.alternatives:
            chosen = [name for name in group if name in given]
            if len(chosen) > 1:
                raise SettingsError(f"Give only one of {' and '.join(chosen)}.")
            if chosen:
                merged = {name: value for name, value in merged.items() if name not in group}
        for name, value in given.items():
            chosen_value = declared[name].choices.get(str(value), value)
            merged[name] = _as_text(value) if declared[name].is_text else chosen_value

        # pydantic would read `true` as 1.
        bools = [n for n, v in given.items() if isinstance(v, bool) and not declared[n].is_switch]
        problems = [declared[name].refuse(given[name]) for name in bools]
        try:
            section = cls.model_validate(merged)
        except ValidationError as error:
            problems += [cls._explain(problem, merged | given) for problem in error.errors()]
        if problems:
            raise SettingsError("\n".join(dict.fromkeys(problems)))
        return section, {name: why for name, why in section.unused().items() if name in given}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], values: Mapping[str, object]) -> str:
        cause = problem.get("ctx", {}).get("error")  # What a validator raised.
        if not problem["loc"]:
            return str(cause or problem["msg"])
        declared = cls.declarations()[flat_name(problem["loc"][0])]
        if problem["type"] == "missing":
            return f"{declared.name} must be given. It takes {declared.allowed}."
        value = values.get(declared.name, declared.default)
        if cause and not declared.is_text:
            return f"{declared.name} cannot be {value!r}: {cause}"
        return declared.refuse(value)

    def unused(self) -> dict[str, str]:
        """Return the settings that the other values make idle, each with the reason."""
        return {}

    def flat(self) -> dict[str, Scalar]:
        """Return the settings that are in use, in the form that `parse` takes."""
        unused = self.unused()
        values = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        for name, value in values.items():
            if not isinstance(value, Scalar):
                raise SettingsError(f"The setting {name} must be a bool, a number or text.")
        return {name: value for name, value in values.items() if name not in unused}


def split_list(text: str, separator: str = ",") -> list[str]:
    """Split as CSV does, so that an item in double quotes may hold the separator."""
    if '"' not in text:
        return [item.strip() for item in text.split(separator) if item.strip()]
    rows = csv.reader([" ".join(text.splitlines())], delimiter=separator, skipinitialspace=True)
    return [item.strip() for item in next(rows) if item.strip()]


def split_pairs(text: str) -> dict[str, str]:
    """Read `a=1,b=2`. Raises `ValueError`."""
    pairs = [split_list(item, "=") for item in split_list(text)]
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name is listed twice")
    return found


def _join(items: Iterable[object], separator: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="").writerow(map(str, items))
    return line.getvalue()


def _as_text(value: object) -> str:
    """Write what TOML or Python can give as a list or a table the way a flag would."""
    if isinstance(value, Mapping):
        value = [_join(pair, "=") for pair in value.items()]
    return _join(value, ",") if isinstance(value, list | tuple) else str(value)
