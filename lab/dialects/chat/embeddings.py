"""OpenAI's embeddings."""

import base64
import struct
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from lab.dialects import openai, parsing
from lab.dialects.wire import EmbeddingRequest, Embeddings, Route
from lab.plumbing import jsontext, limits

_MOST_INPUTS = 2048
_MOST_TOKENS, _MOST_TOKENS_IN_ALL = 8192, 300_000
_OPENAIS_MODELS = ("text-embedding-3", "text-embedding-ada")


class _Body(Struct):
    input: str | list[str | int | list[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=limits.DIMENSIONS)] | None = None


def _parse_request(data: bytes, route: Route) -> EmbeddingRequest:
    body = parsing.parse_body(data, _DECODER)
    model = openai.model_of(body.model, route)
    given = [body.input] if isinstance(body.input, str) else body.input
    ids = [each for each in given if isinstance(each, int)]
    inputs: list[str | list[int]] = [each for each in given if not isinstance(each, int)]
    if ids and inputs:
        raise parsing.invalid("input", "token ids cannot stand beside other inputs")
    inputs = inputs or [ids]
    if not all(inputs):
        raise parsing.invalid("input", "an input cannot be empty")
    if len(inputs) > _MOST_INPUTS:
        raise parsing.invalid("input", f"array length must be {_MOST_INPUTS} or less")
    usual = 3072 if model.endswith("-3-large") else 1536
    is_openais = model.startswith(_OPENAIS_MODELS) or bool(route.model)  # as Azure deploys them
    dimensions = body.dimensions or usual
    return EmbeddingRequest(model, inputs, dimensions, {"as": body.encoding_format}, is_openais)


def _excess(sizes: list[int]) -> str:
    if max(sizes) > _MOST_TOKENS:
        return f"This model's maximum context length is {_MOST_TOKENS} tokens, not {max(sizes)}."
    cause = f"Requested {sum(sizes)} tokens, max {_MOST_TOKENS_IN_ALL} tokens per request"
    return cause if sum(sizes) > _MOST_TOKENS_IN_ALL else ""


def _render_response(request: EmbeddingRequest, vectors: list[list[float]], tokens: int) -> bytes:
    def written(vector: list[float]) -> object:
        if request.echo["as"] != "base64":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": written(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return jsontext.encode({"object": "list", "data": data, "model": request.model, "usage": usage})


_DECODER = msgspec.json.Decoder(_Body)
EMBEDDINGS = Embeddings(_parse_request, _render_response, _excess)
