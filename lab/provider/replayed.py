"""Responses from a recording. It has no way to reach an upstream."""

from lab.dialects.wire import HttpResponse
from lab.provider.source import HttpRequest, Source, Unplayed
from lab.trace import capture
from lab.trace.playback import Playback


class Replayed(Source):
    def __init__(self, playback: Playback) -> None:
        self._playback = playback
        self.takes_any_path = playback.format > 1

    async def respond(self, request: HttpRequest) -> HttpResponse:
        data = capture.without_boundary(request.data, request.headers.get("content-type", ""))
        query = capture.query_of(request.route.query)
        response = self._playback.take(request.method, request.route.path, query, data).response
        return capture.from_event(response) if response else HttpResponse(0, {}, [], "hang")

    def unplayed(self) -> Unplayed:
        return Unplayed([left] if (left := self._playback.unplayed()) else [], [])
