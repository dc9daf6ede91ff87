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
        if response is None:
            return HttpResponse(0, {}, [], "hang")
        return capture.from_event(self._playback.moved(response))

    def unplayed(self) -> Unplayed:
        return Unplayed([left] if (left := self._playback.unplayed()) else [], [])
