"""Formulas over arrays of counts. They are parsed here and never reach Python's `eval`."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from racktel.config.bind import suggest

Floats: TypeAlias = NDArray[np.float64]
_Step: TypeAlias = float | str | tuple[Callable[..., Any], int]  # or a function and its arity

MAX_LENGTH = 10_000
MAX_DEPTH = 64

_NUMBER = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NAME = re.compile(r"[A-Za-z_]\w*(?::\w+(?:=\w+)?)*", re.ASCII)  # as in CBOX0C0:STATE=0x3F
_SYMBOL = re.compile(r"\*\*|[<>=!]=|&&|\|\||[-+*/()<>?:,!]")
_BINARY: dict[str, tuple[int, Callable[..., Any]]] = {
    "||": (1, np.logical_or), "&&": (2, np.logical_and),
    "==": (3, np.equal), "!=": (3, np.not_equal), "<": (3, np.less), "<=": (3, np.less_equal),
    ">": (3, np.greater), ">=": (3, np.greater_equal),
    "+": (4, np.add), "-": (4, np.subtract), "*": (5, np.multiply), "/": (5, np.divide),
    "**": (7, np.power),
}  # fmt: skip
_UNARY: dict[str, Callable[..., Any]] = {"-": np.negative, "+": np.positive, "!": np.logical_not}
_UNARY_RANK = 6
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "min": (np.minimum, 2), "max": (np.maximum, 2), "abs": (np.abs, 1), "sqrt": (np.sqrt, 1),
    "floor": (np.floor, 1), "ceil": (np.ceil, 1),
}  # fmt: skip


class Formula:
    """Raises ValueError unless the text is well formed and uses only the `known` names."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"the formula is longer than {MAX_LENGTH:,} characters")
        self._steps = _Parser(text, known).steps
        self.names = frozenset(step for step in self._steps if isinstance(step, str))
        for name in sorted(self.names.difference(known)):
            raise ValueError(f"unknown name `{name[:60]}`; {suggest(name[:60], known)[:200]}")

    def __call__(self, variables: Mapping[str, Floats | float], length: int) -> Floats:
        """Division by zero gives infinity or NaN."""
        stack: list[Any] = []
        with np.errstate(all="ignore"):
            for step in self._steps:
                if isinstance(step, tuple):
                    function, arity = step
                    stack[-arity:] = [np.asarray(function(*stack[-arity:]), np.float64)]
                else:
                    stack.append(variables[step] if isinstance(step, str) else step)
        return np.array(np.broadcast_to(stack[0], length), np.float64)


class _Parser:
    """Precedence climbing, into postfix steps."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        self._known = known
        self._tokens = self._split(text)[::-1]
        self.steps: list[_Step] = []
        self._choice(0)
        if self._tokens:
            extra = self._tokens[-1]
            raise ValueError("a `)` has no `(`" if extra == ")" else f"unexpected `{extra[:40]}`")

    def _split(self, text: str) -> list[str]:
        tokens = []
        while text := text.lstrip():
            if found := _NAME.match(text):
                token = found[0]
                while token not in self._known and ":" in token:  # the colon of `a?b:c`
                    token = token.rpartition(":")[0]
            elif found := _NUMBER.match(text) or _SYMBOL.match(text):
                token = found[0]
            elif text[0] == "^":
                raise ValueError("`^` is a power to LIKWID but XOR to ClusterCockpit; write `**`")
            else:
                raise ValueError(f"unexpected `{text[0]}`")
            tokens.append(token)
            text = text[len(token) :]
        return tokens

    def _take(self, token: str) -> bool:
        if found := self._tokens[-1:] == [token]:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            place = f"before `{self._tokens[-1][:40]}`" if self._tokens else "at the end"
            raise ValueError(f"a `{token}` is missing {place}")

    def _choice(self, depth: int) -> None:
        self._binary(1, depth)
        if self._take("?"):
            self._choice(depth + 1)
            self._expect(":")
            self._choice(depth + 1)
            self.steps.append((np.where, 3))

    def _binary(self, least: int, depth: int) -> None:
        self._operand(depth)
        while self._tokens and _BINARY.get(self._tokens[-1], (0,))[0] >= least:
            rank, function = _BINARY[self._tokens.pop()]
            self._binary(rank if function is np.power else rank + 1, depth + 1)
            self.steps.append((function, 2))

    def _operand(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"the formula is nested more than {MAX_DEPTH} deep")
        if not self._tokens:
            raise ValueError("a value is missing at the end")
        token = self._tokens.pop()
        if token in _UNARY:
            self._binary(_UNARY_RANK, depth + 1)
            self.steps.append((_UNARY[token], 1))
        elif token == "(":
            self._choice(depth + 1)
            self._expect(")")
        elif _NUMBER.fullmatch(token):
            self.steps.append(float(token))
        elif not _NAME.match(token):
            raise ValueError(f"a value is missing before `{token}`")
        elif self._take("("):
            self._call(token, depth)
        else:
            self.steps.append(token)

    def _call(self, name: str, depth: int) -> None:
        if name.lower() not in _FUNCTIONS:
            raise ValueError(f"unknown function `{name[:60]}`; {suggest(name[:60], _FUNCTIONS)}")
        function, arity = _FUNCTIONS[name.lower()]
        for argument in range(arity):
            if argument:
                self._expect(",")
            self._choice(depth + 1)
        self._expect(")")
        self.steps.append((function, arity))
