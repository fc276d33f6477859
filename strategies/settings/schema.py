"""Declares settings, checks values against the declarations, and describes them."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from task.common.errors import IgnoredSettingError, SettingsError, suggestion

AUTO = "auto"
Scalar = bool | int | float | str

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def setting(default: object, help: str, *, auto: str = "", form: str = "", **bounds: Any) -> Any:
    """Declare a setting.

    `auto` says how the value is chosen when none is given, and `form` how text is written.
    """
    return Field(
        default, description=help, json_schema_extra={"auto": auto, "form": form}, **bounds
    )


def flat_name(field: str) -> str:
    return field.replace("_", "-")


@dataclass(frozen=True)
class Declaration:
    name: str
    default: Scalar
    allowed: str
    help: str
    choices: tuple[str, ...]
    is_text: bool

    @classmethod
    def of(cls, name: str, field: FieldInfo) -> Self:
        extra = typing.cast(dict[str, str], field.json_schema_extra)
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        choices = kinds if typing.get_origin(field.annotation) is Literal else ()
        bounds = [
            f"{words} {getattr(rule, key):g}"
            for key, words in _BOUNDS.items()
            for rule in field.metadata
            if hasattr(rule, key)
        ]
        number = "a whole number" if int in kinds else "a number"
        allowed = f"{number}, {' and '.join(bounds)}" if bounds else number
        return cls(
            name=flat_name(name),
            default=AUTO if extra["auto"] or field.default is None else field.default,
            allowed=extra["form"] or (f"one of {', '.join(choices)}" if choices else allowed),
            help=f"{field.description} Auto: {extra['auto']}"
            if extra["auto"]
            else field.description or "",
            choices=choices,
            is_text=bool(extra["form"]),
        )

    def refuse(self, value: object) -> str:
        hint = suggestion(str(value), self.choices)
        return f"{self.name} must be {self.allowed}; got {value!r}.{hint}"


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
        declared = (Declaration.of(name, field) for name, field in cls.model_fields.items())
        return {declaration.name: declaration for declaration in declared}

    @classmethod
    def parse(
        cls, values: Mapping[str, object], defaults: Mapping[str, object] | None = None
    ) -> Self:
        """Check `values`, with `defaults` for what they leave open. Reports every bad value."""
        declared = cls.declarations()
        given = {flat_name(name): value for name, value in values.items()}
        if unknown := [name for name in given if name not in declared]:
            raise SettingsError(f"Unknown setting {unknown[0]}.{suggestion(unknown[0], declared)}")
        given = {name: value for name, value in given.items() if value not in (AUTO, None)}
        merged = {name: value for name, value in (defaults or {}).items() if name in declared}
        for group in cls.alternatives:
            chosen = [name for name in group if name in given]
            if len(chosen) > 1:
                raise SettingsError(f"Give only one of {' and '.join(chosen)}.")
            if chosen:
                merged = {name: value for name, value in merged.items() if name not in group}
        merged |= {n: _as_text(v) if declared[n].is_text else v for n, v in given.items()}

        # pydantic would read `true` as 1.
        bad = [name for name, value in given.items() if isinstance(value, bool)]
        try:
            section = cls.model_validate(merged)
        except ValidationError as error:
            bad += [str(problem["loc"][0]) for problem in error.errors()]
        if bad:
            shown = merged | given
            raise SettingsError("\n".join(declared[n].refuse(shown[n]) for n in dict.fromkeys(bad)))
        for name, reason in section.unused().items():
            if name in given:
                raise IgnoredSettingError(name, reason)
        return section

    def unused(self) -> dict[str, str]:
        """Return the settings that the other values make idle, each with the reason."""
        return {}

    def flat(self) -> dict[str, Scalar]:
        """Return the settings that are in use, in the form that `parse` takes."""
        unused = self.unused()
        values = self.model_dump(by_alias=True, exclude_none=True)
        return {name: value for name, value in values.items() if name not in unused}


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _as_text(value: object) -> str:
    """Write what TOML or Python can give as a list or a table the way a flag would."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)
