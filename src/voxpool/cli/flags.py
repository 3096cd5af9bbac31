"""Flags and `VOXPOOL_` variables that are made from pydantic models, so that a new field needs no change here.

    @with_flags
    def doctor(config: Annotated[EngineConfig, Flags()]) -> None: ...

The command gets a flag for each field, and is called with the validated model. The model's `model_fields_set` says
which fields the user gave.
"""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from voxpool.errors import ConfigError

_METAVARS = {int: "N", float: "NUMBER", Path: "PATH"}


@dataclass(frozen=True)
class Flags:
    """Marks a command's parameter as a model whose fields are flags.

    A tuple's flag may be repeated, and a mapping or a nested model gets none. A field's `title` names its value in the
    help.
    """

    skip: Collection[str] = ()  # The fields that the command sets itself, or has no use for.
    variables: bool = True  # Whether `VOXPOOL_<FIELD>` stands in for a flag that is not given.
    other_variables: Mapping[str, str] = field(default_factory=dict)  # A variable for a field, read after that one.
    build: Callable[..., BaseModel] | None = None  # Called with the given fields, in place of the model's class.

    def fields(self, model: type[BaseModel]) -> dict[str, FieldInfo]:
        """Return the fields of the model that get a flag."""
        return {name: info for name, info in model.model_fields.items() if name not in self.skip and _fits_flag(info)}

    def parse(self, model: type[BaseModel], arguments: Mapping[str, Any]) -> BaseModel:
        """Build the model from the flags and variables that were given. An error names the one at fault."""
        given = {}
        sources = {}
        for name in self.fields(model):
            variable = self._variable_in_use(name)
            if arguments[name] not in (None, []):
                given[name] = arguments[name]
            elif variable:
                given[name] = os.environ[variable].strip()
                sources[name] = variable
        try:
            return (self.build or model)(**given)
        except ValidationError as error:
            raise ConfigError(" ".join(_describe_problems(error, sources))) from None

    def _variable_in_use(self, name: str) -> str | None:
        """Return the name of the first variable that gives this field a value. An empty one gives none."""
        own = f"VOXPOOL_{name.upper()}" if self.variables else None
        for variable in (own, self.other_variables.get(name)):
            if variable and os.environ.get(variable, "").strip():
                return variable
        return None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is marked with `Flags` by the flags of its model. Namesakes share one flag."""
    parameters: list[inspect.Parameter] = []
    flags: dict[str, inspect.Parameter] = {}
    models: dict[str, tuple[type[BaseModel], Flags]] = {}
    for parameter in inspect.signature(command).parameters.values():
        marked = get_args(parameter.annotation)
        if get_origin(parameter.annotation) is Annotated and isinstance(marked[1], Flags):
            models[parameter.name] = marked
            for name, info in marked[1].fields(marked[0]).items():
                flags.setdefault(name, _flag(name, info))
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def parse_and_run(**arguments: Any) -> None:
        plain = {parameter.name: arguments[parameter.name] for parameter in parameters}
        parsed = {name: marker.parse(model, arguments) for name, (model, marker) in models.items()}
        command(**plain, **parsed)

    vars(parse_and_run)["__signature__"] = inspect.Signature([*parameters, *flags.values()])
    return parse_and_run


def flag_name(name: str) -> str:
    """Return the flag of the field with this name."""
    return "--" + name.replace("_", "-")


def _flag(name: str, info: FieldInfo) -> inspect.Parameter:
    """Make a flag that is None unless it is given. Its value stays text, which the model parses."""
    annotation: Any
    if bool in _types(info.annotation):
        annotation = Annotated[bool | None, typer.Option(help=_help(info), show_default=False)]
    else:
        option = typer.Option(flag_name(name), help=_help(info), show_default=False, metavar=_metavar(info))
        is_repeated = tuple in _types(info.annotation)
        annotation = Annotated[list[str] | None, option] if is_repeated else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _help(info: FieldInfo) -> str:
    """Return the field's description, followed by its default if it has one worth stating."""
    default = info.get_default(call_default_factory=True)
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    if isinstance(default, bool):
        default = "on" if default else "off"
    description = info.description or ""
    if default in (None, "") or "Default:" in description:
        return description
    return f"{description} Default: {default}."


def _metavar(info: FieldInfo) -> str:
    """Return what stands for the value in the help: the choices, or the kind of value."""
    types = list(_types(info.annotation))
    choices = [choice for choice in types if isinstance(choice, str)]
    return info.title or "|".join(choices) or _METAVARS.get(types[0], "TEXT")


def _fits_flag(info: FieldInfo) -> bool:
    """True unless the field is a mapping or a nested model, which cannot be written as text."""
    classes = [kind for kind in _types(info.annotation) if isinstance(kind, type)]
    return not any(issubclass(kind, Mapping | BaseModel) for kind in classes)


def _types(annotation: Any) -> Iterator[Any]:
    """Flatten an annotation into its classes and its literal values."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _types(get_args(annotation)[0])
    elif origin is Literal:
        yield from get_args(annotation)
    elif origin in (None, dict, list, tuple):
        yield origin or annotation
    else:
        for member in get_args(annotation):
            yield from _types(member)


def _describe_problems(error: ValidationError, variables: Mapping[str, str]) -> Iterator[str]:
    """Give a sentence for each bad value, which starts with the variable or the flag that it came from."""
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["loc"]:
            name = str(problem["loc"][0])
            message = f"{variables.get(name) or flag_name(name)}: {message}"
        yield f"{message}."
