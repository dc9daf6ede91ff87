"""Answers from a recording. It has no way to reach an upstream."""

from lab import jsontext
from lab.errors import ScriptError
from lab.provider.source import Incoming
from lab.trace import answers
from lab.trace.answers import Answer
from lab.trace.playback import Playback


class Replayed:
    def __init__(self, playback: Playback) -> None:
        self.playback = playback

    async def answer(self, incoming: Incoming) -> Answer:
        body = jsontext.as_object(jsontext.loads_or(incoming.data, None))
        try:
            response = self.playback.take(incoming.path, body).response
        except ScriptError as miss:
            return answers.lab_error(incoming.dialect, miss.code, str(miss))
        return answers.from_event(response) if response else Answer(0, {}, [], "hang")
