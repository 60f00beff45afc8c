"""The functions that a statement starts with. Those on whole metrics are in metric_editors.py."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from racktel.model.patterns import filled_in, replaced

from .functions import ConverterName, Glob, Regex, Settable, function
from .values import StatementError, expect, storable


def _map(target: Settable) -> dict[str, Any]:
    """Maps are changed where they are."""
    found: dict[str, Any] = expect(target.get(), dict)
    return found


def _keep(target: Settable, is_wanted: Callable[[str], Any]) -> None:
    found = _map(target)
    for key in [key for key in found if not is_wanted(key)]:
        del found[key]


@function("set")
def set_(target: Settable, value: Any) -> None:
    target.set(value)


@function()
def delete_key(target: Settable, key: str) -> None:
    _map(target).pop(key, None)


@function()
def delete_matching_keys(target: Settable, pattern: Regex) -> None:
    _keep(target, lambda key: not pattern.search(key))


@function()
def keep_keys(target: Settable, keys: list[str]) -> None:
    _keep(target, keys.__contains__)


@function()
def keep_matching_keys(target: Settable, pattern: Regex) -> None:
    _keep(target, pattern.search)


@function()
def limit(target: Settable, limit: int, priority_keys: list[str]) -> None:
    if limit < len(priority_keys):
        raise StatementError("the limit is less than the number of priority keys")
    ranked = sorted(_map(target), key=lambda key: key not in priority_keys)
    _keep(target, set(ranked[:limit]).__contains__)


@function()
def truncate_all(target: Settable, limit: int) -> None:
    found = _map(target)
    for key, value in found.items():
        if isinstance(value, str) and 4 * len(value) > limit >= 0:
            found[key] = value.encode()[:limit].decode(errors="ignore")


@function()
def merge_maps(
    target: Settable, source: dict[str, Any], strategy: Literal["insert", "update", "upsert"]
) -> None:
    found = _map(target)
    for key, value in storable(source).items():
        if strategy == "upsert" or (key in found) == (strategy == "update"):
            found[key] = value


@function()
def append(target: Settable, value: Any = ..., values: list[Any] | None = None) -> None:
    old = target.get()
    old = old if isinstance(old, list) else [] if old is None else [old]
    target.set([*old, *(() if value is ... else [value]), *(values or ())])


@function()
def flatten(target: Settable, prefix: str = "", depth: int = 2**31) -> None:
    def leaves(name: str, value: Any, level: int) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict | list) or level >= depth:
            yield name, value
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}.{key}", item, level + 1)

    named = ((f"{prefix}.{k}" if prefix else k, value) for k, value in _map(target).items())
    target.set(dict(leaf for name, value in named for leaf in leaves(name, value, 0)))


def _finished(text: str, convert: Any, form: str) -> str:
    return form.replace("%s", expect(convert(text), str), 1) if convert else text


def _substituted(text: str, regex: Any, template: str, convert: Any, form: str) -> str:
    return replaced(regex, text, lambda found: _finished(filled_in(template, found), convert, form))


@function()
def replace_pattern(
    target: Settable,
    regex_pattern: Regex,
    replacement: str,
    function: ConverterName = None,
    replacement_format: str = "%s",
) -> None:
    if isinstance(text := target.get(), str):
        target.set(_substituted(text, regex_pattern, replacement, function, replacement_format))


@function()
def replace_all_patterns(
    target: Settable,
    mode: Literal["key", "value"],
    regex_pattern: Regex,
    replacement: str,
    function: ConverterName = None,
    replacement_format: str = "%s",
) -> None:
    def changed(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        return _substituted(text, regex_pattern, replacement, function, replacement_format)

    pairs = _map(target).items()
    target.set(dict((changed(k), v) if mode == "key" else (k, changed(v)) for k, v in pairs))


@function()
def replace_match(
    target: Settable,
    pattern: Glob,
    replacement: str,
    function: ConverterName = None,
    replacement_format: str = "%s",
) -> None:
    if isinstance(text := target.get(), str) and pattern.fullmatch(text):
        target.set(_finished(replacement, function, replacement_format))


@function()
def replace_all_matches(
    target: Settable,
    pattern: Glob,
    replacement: str,
    function: ConverterName = None,
    replacement_format: str = "%s",
) -> None:
    found = _map(target)
    for key, value in found.items():
        if isinstance(value, str) and pattern.fullmatch(value):
            found[key] = _finished(replacement, function, replacement_format)
