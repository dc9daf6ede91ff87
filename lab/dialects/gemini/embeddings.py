"""Gemini's embeddings: one, a batch, or Vertex's `predict`."""

import msgspec

from lab.billing.tokens import count_once
from lab.conversation import Media, text_of
from lab.dialects import parsing
from lab.dialects.gemini.parts import camel, of_content
from lab.dialects.wire import EmbeddingRequest, Embeddings, Route
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object, as_count, as_objects, as_text

_DECODER = msgspec.json.Decoder(Object)


def _parse_request(data: bytes, route: Route) -> EmbeddingRequest:
    body = camel(parsing.parse_body(data, _DECODER))
    form = next((key for key in ("requests", "instances") if key in body), "content")
    asked = [body] if form == "content" else list(map(camel, as_objects(body[form])))
    inputs: list[str | list[int]] = [_text(each.get("content")) for each in asked]
    if not (inputs and all(inputs)):
        raise parsing.invalid(form, "the content to embed must not be empty")
    settings = asked[0] | camel(asked[0].get("embedContentConfig")) | camel(body.get("parameters"))
    usual = 3072 if route.model.startswith("gemini") else 768
    dimensions = as_count(settings.get("outputDimensionality")) or usual
    if dimensions > limits.DIMENSIONS:
        raise parsing.invalid("outputDimensionality", f"it is over {limits.DIMENSIONS:,}")
    return EmbeddingRequest(route.model, inputs, dimensions, {"form": form})


def _text(content: object) -> str:
    parts = of_content(content)
    digests = [part.digest for part in parts if isinstance(part, Media)]
    return as_text(content) or " ".join([text_of(parts, "\n"), *digests]).strip()


def _statistics(text: str) -> Object:
    return {"token_count": count_once(text), "truncated": False}


def _render_response(request: EmbeddingRequest, vectors: list[list[float]], tokens: int) -> bytes:
    listed: list[Object] = [{"values": vector} for vector in vectors]
    if request.echo["form"] == "instances":
        predictions = [
            {"embeddings": each | {"statistics": _statistics(as_text(text))}}
            for each, text in zip(listed, request.inputs, strict=True)
        ]
        return jsontext.encode({"predictions": predictions})
    is_batch = request.echo["form"] == "requests"
    return jsontext.encode({"embeddings": listed} if is_batch else {"embedding": listed[0]})


EMBEDDINGS = Embeddings(_parse_request, _render_response)
