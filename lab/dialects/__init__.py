"""The wire formats. Each translates requests in, and replies both out and in."""

from lab.dialects import chat, messages, responses
from lab.dialects.wire import Dialect

DIALECTS: dict[str, Dialect] = {
    each.name: each for each in (chat.DIALECT, responses.DIALECT, messages.DIALECT)
}
BY_PATH: dict[str, Dialect] = {each.path: each for each in DIALECTS.values()}
