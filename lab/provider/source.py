"""What the request handler asks of a source of answers."""

from collections.abc import AsyncGenerator, Mapping
from typing import Protocol

from msgspec import Struct

from lab.dialects.wire import Dialect
from lab.trace.answers import Answer


class Incoming(Struct):
    method: str
    path: str  # what follows /v1/
    dialect: Dialect
    data: bytes
    headers: Mapping[str, str]
    query: str


class Live(Struct):
    """An answer whose body is still arriving. `feed` sets `answer.end` if it breaks."""

    answer: Answer
    feed: AsyncGenerator[bytes, None]


class Source(Protocol):
    async def answer(self, incoming: Incoming) -> Answer | Live: ...
