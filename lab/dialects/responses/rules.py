"""What the real Responses API refuses in a list of items."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lab.conversation import Call, Message, OfferedTool, Reasoning
from lab.dialects import openai, signing
from lab.dialects.responses.parts import OUTPUTS
from lab.dialects.wire import ApiError
from lab.errors import clip

_MAX_CALL_ID = 64
_MAX_OUTPUT = 10_485_760
_VENDORS_IDS = ("msg_", "fc_", "rs_", "ctc_")
_LABS_ID = re.compile(r"[a-z]+_lab\d+t\d")
# The id of the item that follows the lab's own reasoning ends in the digest of that reasoning.
_AFTER_REASONING = re.compile(r"[a-z]+_(lab\d+t\d+)(?:p0)?_\w{8}_(\w{8})")


class Item(NamedTuple):
    kind: str
    message: Message
    tools: tuple[OfferedTool, ...] = ()  # that it offers from here on


def item_violations(items: Sequence[Item], is_stored: bool) -> Iterator[ApiError]:
    seen: set[str] = set()
    in_this_reply: set[str] = set()
    for index, (kind, message, _) in enumerate(items):
        if kind in OUTPUTS:
            yield from _output(message, f"input[{index}]")
        if in_this_reply and message.role != "assistant":
            in_this_reply = set()
        if not message.id and kind != "reasoning":
            continue
        # Two conversations get the same ids from the lab, so only within a reply is it certain.
        earlier = in_this_reply if message.id in seen and _LABS_ID.match(message.id) else seen
        if message.id in earlier and message.id.startswith(_VENDORS_IDS):
            cause = "Remove duplicate items from your input and try again."
            yield ApiError(f"Duplicate item found with id {message.id}. {cause}", "input")
        if kind == "reasoning":
            yield from _reasoning(message, items[index + 1 : index + 2], is_stored)
        elif kind == "item_reference" and not is_stored and "_lab" in message.id:
            yield _not_stored(message.id)
        elif led := _AFTER_REASONING.fullmatch(message.id):
            needed = f"rs_{led[1]}_{led[2]}"
            if needed not in seen:
                cause = f"was provided without its required 'reasoning' item: {needed!r}"
                yield ApiError(f"Item {message.id!r} of type {kind!r} {cause}.", "input")
        seen.add(message.id)
        in_this_reply.add(message.id)


def repeated_lab_ids(items: Sequence[Item]) -> Iterator[str]:
    for item_id, count in Counter([item.message.id for item in items]).most_common(3):
        if count > 1 and _LABS_ID.match(item_id):
            yield f"{clip(item_id)} came twice: OpenAI refuses that, unless it joins two histories"


def _output(message: Message, place: str) -> Iterator[ApiError]:
    param = f"{place}.call_id"
    if not message.call_id:
        yield ApiError(f"Invalid '{param}': empty string.", param, "empty_string")
    too_long = (
        openai.too_long(message.call_id, _MAX_CALL_ID, param),
        openai.too_long(message.text, _MAX_OUTPUT, f"{place}.output"),
    )
    yield from filter(None, too_long)


def _reasoning(message: Message, following: Sequence[Item], is_stored: bool) -> Iterator[ApiError]:
    signature = next((p.signature for p in message.parts if isinstance(p, Reasoning)), "")
    is_ours = message.id.startswith("rs_lab")
    if signature and signing.check(signature).is_damaged(is_ours):
        yield ApiError(
            f"The encrypted content for item {message.id} could not be verified. Reason: "
            "Encrypted content could not be decrypted or parsed.",
            code="invalid_encrypted_content",
        )
    if is_ours and not (signature or is_stored):
        yield _not_stored(message.id)
    if not any(each.message.role == "assistant" or each.message.opaque for each in following):
        yield _not_followed(message)


def followers_without_ids(items: Sequence[Item]) -> Iterator[ApiError]:
    """Only OpenAI refuses these. Other servers mostly give their reasoning other ids."""
    for item, follower in pairwise(items):
        is_openais = item.kind == "reasoning" and item.message.id.startswith("rs_")
        if is_openais and follower.kind == "message" and not follower.message.id:
            yield _not_followed(item.message)


def _not_followed(reasoning: Message) -> ApiError:
    cause = "was provided without its required following item"
    return ApiError(f"Item {reasoning.id!r} of type 'reasoning' {cause}.", "input")


def _not_stored(item_id: str) -> ApiError:
    cause = "Items are not persisted when `store` is set to false."
    return ApiError(f"Item with id {item_id!r} not found. {cause}", "input", status=404)


def pairing_violations(
    messages: Sequence[Message], items: Sequence[Item], has_full_history: bool
) -> Iterator[ApiError]:
    """Unless it `has_full_history`, a call may be in a part that only the provider has."""
    asked: dict[str, Call] = {}
    waiting: dict[str, Call] = {}
    for message in messages:
        for call in message.calls:
            asked[call.id] = waiting[call.id] = call
        if message.role == "tool":
            if has_full_history and message.call_id not in asked:
                yield from _unasked(message, items)
            waiting.pop(message.call_id, None)
    for call in waiting.values():
        if call.kind != "built_in":
            kind = "custom tool" if call.kind == "custom" else "function"
            yield ApiError(f"No tool output found for {kind} call {call.id}.", "input")


def _unasked(result: Message, items: Sequence[Item]) -> Iterator[ApiError]:
    kind = next((item.kind for item in items if item.message is result), OUTPUTS[0])
    if kind in OUTPUTS:
        cause = f"No tool call found for {kind.replace('_', ' ')} with call_id {result.call_id}."
        yield ApiError(cause, "input")
