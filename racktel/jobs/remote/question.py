"""What a command wants of the job store, as a value that can be sent to the cluster tier.

To add one: subclass `Question`, and list it in known.py. Its fields and its answer are
dataclasses, plain values or arrays. Print from the answer alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, get_args

import msgspec
import numpy as np

from racktel.errors import BadData
from racktel.jobs.model import JobFilter, Rights

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

A = TypeVar("A")

CONTENT_TYPE = "application/vnd.msgpack"
MAX_QUESTION_BYTES = 256 * 2**10


@dataclass(frozen=True, kw_only=True)
class Question(ABC, Generic[A]):
    """The tier puts the asker's rights into `filter`. An answer must hold nothing beyond them."""

    name: ClassVar[str]  # in the URL. A change that an older peer would misread needs a new one
    filter: JobFilter = field(default_factory=JobFilter)

    @abstractmethod
    def answer(self, store: "JobStore") -> A: ...


class JobSource(Protocol):
    @property
    def place(self) -> str:
        """Ends a sentence such as "there is no job 7"."""

    def ask(self, question: Question[A]) -> A:
        """Raises ConfigError if the question is wrong, and else RacktelError."""


class LocalJobs:
    def __init__(self, store: "JobStore") -> None:
        self.place = f"in {store.database.name}"
        self._store = store

    def ask(self, question: Question[A]) -> A:
        return question.answer(self._store)


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_pack_array)


def decode_answer(question: Question[A], data: bytes) -> A:
    """Raises ValueError."""
    answer: A = _answer_decoder(type(question)).decode(data)
    return answer


def decode_question(kind: type[Question[A]], data: bytes, rights: Rights | None) -> Question[A]:
    """Raises BadData."""
    try:
        question = msgspec.msgpack.decode(data, type=kind)
        _check_understood(msgspec.msgpack.decode(data), question)
    except (ValueError, RecursionError, TypeError) as error:
        raise BadData(f"the cluster tier cannot read the question: {error}") from None
    return replace(question, filter=replace(question.filter, rights=rights))


def _check_understood(sent: object, understood: object) -> None:
    """To pass over a newer command's condition would be to answer another question."""
    if isinstance(sent, dict) and hasattr(understood, "__dataclass_fields__"):
        for key, value in sent.items():
            if key in understood.__dataclass_fields__:
                _check_understood(value, getattr(understood, key))
            elif value:
                raise ValueError(f"it does not know `{key[:50]}`; upgrade it")


@cache
def _answer_decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(get_args(kind.__orig_bases__[0])[0], dec_hook=_unpack_array)


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)
