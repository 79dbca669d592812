"""What the public calls return: a whole reply, or its pieces as they are made."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from tenon.chat.reasoning import ReasoningSplitter
from tenon.core.engine import Engine
from tenon.core.request import Request
from tenon.core.step import Logprob
from tenon.errors import TenonError


@dataclass(frozen=True)
class Completion:
    text: str  # without the reasoning, the end token or the stop string
    token_ids: list[int]  # every token that was generated, the end token too
    finish_reason: str  # "stop": an end token or a stop string; "length": max_tokens, or the end of the context
    prompt_tokens: int
    cached_tokens: int  # how many of the prompt's tokens came from the prefix cache
    logprobs: list[Logprob] | None = None  # one for each of `token_ids`, if asked for
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Piece(str):
    """The next stretch of a reply's text, which may be empty, with what came along with it."""

    token_ids: list[int]
    reasoning: str = ""
    logprobs: list[Logprob] | None = None
    completion: Completion | None = None  # on the last piece: the whole reply

    def __new__(cls, text: str, token_ids: list[int] | None = None) -> Self:
        piece = str.__new__(cls, text)
        piece.token_ids = token_ids or []
        return piece

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> str | None:
        return self.completion.finish_reason if self.completion else None


def follow(engine: Engine, request: Request, splitter: ReasoningSplitter | None) -> Iterator[Piece]:
    """Runs the engine until a submitted request ends, and yields a piece whenever it has grown."""
    assert request.sampler
    first, wants_logprobs = request.prompt_tokens, request.sampler.settings.logprobs is not None
    texts = request.text.pieces if request.text else []
    tokens_seen, texts_seen = first, 0
    content: list[str] = []
    reasoning: list[str] = []
    while True:
        while len(request.tokens) == tokens_seen and not request.finish_reason:
            engine.advance()
        reason = request.finish_reason  # read first: another thread's step may be adding to the request
        if reason == "error":
            raise TenonError(
                "The model's logits are not finite numbers, so its weights are damaged. Download it again."
            )
        tokens, new_texts = request.tokens[tokens_seen:], texts[texts_seen:]
        thought, text = "", "".join(new_texts)
        if splitter:
            thought, text = splitter.push(text)
            if reason:
                last_thought, last_text = splitter.finish()
                thought, text = thought + last_thought, text + last_text
        piece = Piece(text, tokens)
        content.append(text)
        if thought:
            piece.reasoning = thought
            reasoning.append(thought)
        if wants_logprobs:
            piece.logprobs = request.logprobs[tokens_seen - first : tokens_seen - first + len(tokens)]
        tokens_seen, texts_seen = tokens_seen + len(tokens), texts_seen + len(new_texts)
        if reason:
            piece.completion = Completion(
                "".join(content),
                request.tokens[first:],
                reason,
                prompt_tokens=first,
                cached_tokens=request.cached_tokens or 0,
                logprobs=request.logprobs if wants_logprobs else None,
                reasoning="".join(reasoning) or None,
            )
        yield piece
        if reason:
            return
