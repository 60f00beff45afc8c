"""How a function is declared: its Python signature says what OTTL may pass to it."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, "Function"] = {}


# Arguments that are prepared at start, and so must be written out.
Regex: TypeAlias = Annotated[Any, "regex"]
Glob: TypeAlias = Annotated[Any, "glob"]  # with `*` and `?`; it arrives as a regular expression
ConverterName: TypeAlias = Annotated[Any, "converter"]  # of one text, such as SHA256


class Settable(NamedTuple):
    """An argument that is a path, which the function may set."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


class Parameter(NamedTuple):
    name: str
    kind: Any
    is_required: bool

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


class Function(NamedTuple):
    call: Callable[..., Any]
    parameters: list[Parameter]
    level: str  # if it has one, it is called with that level of the data first
    varies: bool  # its result differs from call to call
    check: Callable[..., object] | None  # gets the written-out arguments, and raises ValueError


def function(
    name: str = "",
    *,
    level: str = "",
    varies: bool = False,
    check: Callable[..., object] | None = None,
) -> Callable[[F], F]:
    """Editors keep their Python name. Converters, which give a value, start with a capital."""

    def register(call: F) -> F:
        parameters = [
            Parameter(one.name, _kind(one.annotation), one.default is one.empty)
            for one in inspect.signature(call).parameters.values()
        ]
        given = parameters[bool(level) :]
        FUNCTIONS[name or call.__name__] = Function(call, given, level, varies, check)
        return call

    return register


def _kind(annotation: Any) -> Any:
    if metadata := getattr(annotation, "__metadata__", None):
        return metadata[0]
    options = get_args(annotation)
    if type(None) in options:
        return _kind(options[0])
    return get_origin(annotation) if get_origin(annotation) in (dict, list) else annotation
