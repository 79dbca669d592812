"""Reshapes a conversation into what a template can render, without moving anything: that would defeat the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from tenon.chat.messages import Message

INSTRUCTION_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Habits:
    """What a template does with roles. Templates do not declare it, so `probe` finds out."""

    first_roles: frozenset[str]  # the instruction roles that it renders at the start
    later_roles: frozenset[str]  # ... and those that it keeps in position further on
    alternates: bool  # it refuses two user messages in a row


def probe(render: Callable[[list[Message]], str | None], knows_developer: bool) -> Habits:
    """`render` gives None for messages that the template refuses."""

    def keeps_order(*roles: str) -> bool:
        words = [f"probe{index}" for index in range(len(roles))]
        text = render([{"role": role, "content": word} for role, word in zip(roles, words, strict=True)])
        places = [(text or "").lower().find(word) for word in words]
        return places[0] >= 0 and places == sorted(places)

    roles = INSTRUCTION_ROLES if knows_developer else ("system",)
    if not keeps_order("user", "assistant", "user"):  # it is no ordinary template, so leave its input alone
        return Habits(frozenset(roles), frozenset(roles), alternates=False)
    return Habits(
        first_roles=frozenset(role for role in roles if keeps_order(role, "user")),
        later_roles=frozenset(role for role in roles if keeps_order("user", "assistant", role, "user")),
        alternates=not keeps_order("user", "user"),
    )


def place_instructions(messages: list[Message], habits: Habits) -> list[Message]:
    """A system or developer message that the template would refuse, drop or move becomes user text."""
    placed: list[Message] = []
    for message in messages:
        role = message["role"]
        if role in INSTRUCTION_ROLES:
            known = habits.later_roles if placed else habits.first_roles
            role = role if role in known else "system" if "system" in known else "user"
            if role == "user" and len(placed) == 1 and placed[0]["role"] in INSTRUCTION_ROLES:
                append_text(placed[0], message["content"])
                continue
        if role == "user" and habits.alternates and placed:
            if placed[-1]["role"] == "user":
                append_text(placed[-1], message["content"])
                continue
            if placed[-1]["role"] == "tool":
                placed.append({"role": "assistant", "content": ""})
        placed.append(message | {"role": role})
    return placed


def link_results(messages: list[Message]) -> list[Message]:
    """Gives each result the id and the name of its call, and the order of the calls: most templates show no ids."""
    linked: list[Message] = []
    for index, (message, results) in enumerate(_turns(messages)):
        calls = message.get("tool_calls", [])
        for number, call in enumerate(calls):
            call.setdefault("id", f"call_{index}_{number}")
        places = {call["id"]: place for place, call in reversed(list(enumerate(calls)))}
        claimed = {result.get("tool_call_id") for result in results}
        unanswered = (call["id"] for call in calls if call["id"] not in claimed)
        for result in results:
            if "tool_call_id" not in result and (id := next(unanswered, None)) is not None:
                result["tool_call_id"] = id
            if result.get("tool_call_id") in places:
                result.setdefault("name", calls[places[result["tool_call_id"]]]["function"]["name"])
        linked += [message, *sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))]
    return linked


def one_call_each(messages: list[Message]) -> list[Message]:
    """For templates that render one call a message: parallel calls become a sequence of calls and results."""
    split: list[Message] = []
    for message, results in _turns(messages):
        calls, answers = message.get("tool_calls", []), iter(results)
        answer = next(answers, None)
        split.append(message | {"tool_calls": calls[:1]} if calls else message)
        for call, following in pairwise(calls):
            if answer is not None and answer.get("tool_call_id") == call["id"]:
                split.append(answer)
                answer = next(answers, None)
            split.append({"role": "assistant", "content": "", "tool_calls": [following]})
        split += [] if answer is None else [answer, *answers]
    return split


def preambles_as_reasoning(messages: list[Message]) -> None:
    """For templates that have no place for text before a call."""
    for message in messages:
        if "tool_calls" in message and message["content"]:
            append_text(message, message["content"], "reasoning_content")
            message["content"] = ""


def append_text(message: Message, text: str, key: str = "content") -> None:
    message[key] = "\n\n".join(filter(None, (message.get(key), text)))


def _turns(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns
