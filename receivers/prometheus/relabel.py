"""Prometheus's relabelling."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

from racktel.api import Settings, setting
from racktel.model.patterns import Pattern, filled_in, pattern

_NEED_A_TARGET = "replace", "hashmod", "lowercase", "uppercase", "keepequal", "dropequal"


class RelabelRule(Settings):
    action: Literal[
        "replace", "keep", "drop", "keepequal", "dropequal", "hashmod", "labelmap", "labeldrop",
        "labelkeep", "lowercase", "uppercase",
    ] = setting("As in Prometheus.", default="replace")  # fmt: skip
    source_labels: list[str] = setting("Their values are joined.", default=[])
    separator: str = setting("By this.", default=";")
    regex: str = setting("It must match the whole.", default="(.*)")
    target_label: str = setting("The label to set or compare.", default="")
    replacement: str = setting("Its value; write a group as `$$1`.", default="$1")
    modulus: int = setting("For `hashmod`.", default=0)

    def check(self) -> None:
        pattern(self.regex)
        if self.action in _NEED_A_TARGET and not self.target_label:
            raise ValueError(f"`{self.action}` needs a `target_label`")
        if self.action == "hashmod" and self.modulus < 1:
            raise ValueError("`hashmod` needs a `modulus` above 0")
        if self.action in ("labeldrop", "labelkeep") and (self.source_labels or self.target_label):
            raise ValueError(f"`{self.action}` takes only `regex`")

    @property
    def compiled(self) -> Pattern:
        return pattern(f"(?s){self.regex}")


def relabelled(labels: Mapping[str, str], rules: Sequence[RelabelRule]) -> dict[str, str] | None:
    """None if a rule drops it. A label that is empty is no label."""
    result = {name: value for name, value in labels.items() if value}
    for rule in rules:
        value = rule.separator.join(result.get(name, "") for name in rule.source_labels)
        if rule.action in ("keep", "drop"):
            if bool(rule.compiled.fullmatch(value)) == (rule.action == "drop"):
                return None
        elif rule.action in ("keepequal", "dropequal"):
            if (value == result.get(rule.target_label, "")) == (rule.action == "dropequal"):
                return None
        else:
            for name, new in _changes(rule, value, result).items():
                if name and new:
                    result[name] = new
                else:
                    result.pop(name, None)
    return result


def _changes(rule: RelabelRule, value: str, labels: Mapping[str, str]) -> dict[str, str]:
    match = rule.compiled.fullmatch
    if rule.action == "replace":
        if found := match(value):
            return {filled_in(rule.target_label, found): filled_in(rule.replacement, found)}
        return {}
    if rule.action == "labelmap":
        matches = ((match(name), own) for name, own in labels.items())
        return {filled_in(rule.replacement, found): own for found, own in matches if found}
    if rule.action in ("labeldrop", "labelkeep"):
        return {name: "" for name in labels if bool(match(name)) == (rule.action == "labeldrop")}
    if rule.action == "hashmod":
        digest = hashlib.md5(value.encode(), usedforsecurity=False).digest()
        return {rule.target_label: str(int.from_bytes(digest[8:]) % rule.modulus)}
    return {rule.target_label: value.lower() if rule.action == "lowercase" else value.upper()}
