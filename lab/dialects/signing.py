"""The signatures on the lab's reasoning. Each can be checked from itself, with no state."""

import base64
import binascii
import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from lab.conversation import Call, Message, Reasoning

ON_EVERY_CALL = re.compile(r"gemini-[3-9](?!.*image)")  # models that demand their signatures back
CORRUPTED = "Corrupted thought signature."
_MARK = b"looplab."  # at both ends, so that a signature that was cut or edited is still known
_SHORTEST_REAL = 32  # characters
_NO_REPLY = Message("assistant")
_WHOLE = re.compile(rb"looplab\.(\w+)\.(\w{8})\.(.{18})looplab\.", re.DOTALL)


class Checked(NamedTuple):
    is_ours: bool
    stamp: str = ""  # empty unless the signature is ours and whole
    fits_text: bool = False
    may_be_a_vendors: bool = False

    def is_damaged(self, in_our_reply: bool = False) -> bool:
        """Whether the lab's signature was edited, or something that is none took its place."""
        return not self.stamp and (self.is_ours or (in_our_reply and not self.may_be_a_vendors))


def _signed(stamp: str, digest: str) -> bytes:
    head = f"{stamp}.{digest}.".encode()
    # The first bytes are `+` and `/` in base64, which clients send back in another alphabet.
    return _MARK + head + b"\xfb\xff\xfe" * 2 + hashlib.sha256(head).digest()[:12] + _MARK


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def sign(stamp: str, text: str) -> str:
    return base64.b64encode(_signed(stamp, _digest(text))).decode()


def check(signature: str, text: str = "") -> Checked:
    """Takes either base64 alphabet, with or without padding."""
    letters = signature.rstrip("=").replace("-", "+").replace("_", "/")
    try:
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except (binascii.Error, ValueError):
        data = b""
    found = _WHOLE.fullmatch(data)
    is_exact = base64.b64encode(data).decode().rstrip("=") == letters
    if found and is_exact and data == _signed(stamp := found[1].decode(), found[2].decode()):
        return Checked(True, stamp, found[2].decode() == _digest(text))
    is_ours = _MARK in data or base64.b64encode(_MARK[:6]).decode() in signature
    return Checked(is_ours, may_be_a_vendors=not is_ours and len(signature) >= _SHORTEST_REAL)


def missing_from(call: Call, position: int) -> str:
    return (
        "Function call is missing a thought_signature in functionCall parts. This is "
        "required for tools to work correctly. Additional data, function call "
        f"`default_api:{call.name}` , position {position}."
    )


def _last_reply(messages: Sequence[Message]) -> Message:
    for message in reversed(messages):
        if message.role == "assistant":
            return message
    return _NO_REPLY


def misplaced(messages: Sequence[Message]) -> tuple[str, ...]:
    """For vendors whose reasoning comes before the calls that it led to, as the lab's does."""
    last = _last_reply(messages)
    if not last.calls:
        return ()
    after = last.parts[last.parts.index(last.calls[0]) :]
    if any(isinstance(part, Reasoning) and check(part.signature).stamp for part in after):
        return ("the reasoning came back after the call, and not before it",)
    return ()


def is_last_foreign(messages: Sequence[Message]) -> bool:
    """Whether the last reply has signatures, and none of them is the lab's."""
    parts = _last_reply(messages).parts
    signed = [part.signature for part in parts if isinstance(part, Reasoning) and part.signature]
    return bool(signed) and not any(check(each).stamp for each in signed)
