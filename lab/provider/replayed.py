"""Responses from a recording. It has no way to reach an upstream."""

from lab import jsontext
from lab.dialects.wire import HttpResponse
from lab.provider.source import HttpRequest, Source
from lab.trace import capture
from lab.trace.playback import Playback


class Replayed(Source):
    def __init__(self, playback: Playback) -> None:
        self._playback = playback

    async def respond(self, request: HttpRequest) -> HttpResponse:
        body = jsontext.as_object(jsontext.loads_or(request.data, None))
        response = self._playback.take(request.route.path, body).response
        return capture.from_event(response) if response else HttpResponse(0, {}, [], "hang")

    def problems(self) -> list[str]:
        return [left] if (left := self._playback.unplayed()) else []
