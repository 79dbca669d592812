"""`LLM`: one model on one device, and the calls that users make of it."""

import dataclasses
import math
import os
import secrets
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from tenon import machine
from tenon.backends import open_backend
from tenon.chat.reasoning import ReasoningSplitter
from tenon.chat.template import ChatTemplate
from tenon.completion import Completion, Piece, follow
from tenon.core.budget import plan_memory
from tenon.core.engine import Engine
from tenon.core.request import Request
from tenon.core.sampling import Sampler, require
from tenon.core.text import TextStream
from tenon.errors import TenonError
from tenon.formats.tokenizer import Tokenizer
from tenon.loading import load

Prompt = str | Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Job = tuple[Request, ReasoningSplitter | None]


class Options(TypedDict, total=False):
    """What every generating call takes. For each, None means the checkpoint's default."""

    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None


class AllOptions(Options, total=False):
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


class LLM:
    """A loaded model. Calls from several threads, and several open streams, run together as one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        quant: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        cache_bytes: int | None = None,
        prefix_cache: bool = True,
        chat_template: str | None = None,
        draft: str | None = "auto",
        tp: int = 1,
    ) -> None:
        if draft not in ("auto", None):
            raise TenonError(f"Speculative decoding (draft={draft!r}) is not supported. Leave draft out.")
        if tp != 1:
            raise TenonError(f"Tensor parallelism (tp={tp!r}) is not supported. Leave tp out.")
        if threads is not None:
            require("threads", threads, 1, 256, whole=True)
        if cache_bytes is not None:
            require("cache_bytes", cache_bytes, 1, math.inf)
            cache_bytes = int(min(cache_bytes, 2**62))
        self._loaded = loaded = load(model, quant)
        if context is not None:
            require("context", context, 1, loaded.model.context, whole=True)
        self._template = ChatTemplate(loaded.tokenizer, chat_template) if loaded.tokenizer else None
        backend = open_backend(device, loaded.model, threads)
        try:
            pages, self._context = plan_memory(backend, loaded.model.context, context, cache_bytes)
            backend.allocate(pages, self._context)
        except BaseException:
            backend.close()
            raise
        self._engine = Engine(backend, pages, prefix_cache)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._finalizer.atexit = False  # the process's end frees everything, and need not wait for a step

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._context

    @property
    def tokenizer(self) -> Tokenizer:
        if self._loaded.tokenizer is None:
            raise TenonError(f"{self._loaded.name} has no tokenizer, so it cannot work with text. Give it token ids.")
        return self._loaded.tokenizer

    @overload
    def generate(  # type: ignore[overload-overlap]  # a text is a sequence of texts too
        self, prompt: Prompt, max_tokens: int | None = ..., temperature: float | None = ..., seed: int | None = ...,
        stop: str | Sequence[str] | None = ..., ignore_eos: bool = ..., **options: Unpack[Options],
    ) -> Completion: ...  # fmt: skip

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., temperature: float | None = ...,
        seed: int | Sequence[int] | None = ..., stop: str | Sequence[str] | None = ..., ignore_eos: bool = ...,
        **options: Unpack[Options],
    ) -> list[Completion]: ...  # fmt: skip

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Completion | list[Completion]:
        """Continues a text or a list of ids. A list of prompts runs as one batch, with one seed or a seed for each."""
        many = _is_list(prompt) and len(prompt) > 0 and (isinstance(prompt[0], str) or _is_list(prompt[0]))
        prompts = cast(Sequence[Prompt], prompt if many else [prompt])
        seeds = cast(Sequence[int], seed) if many and _is_list(seed) else [cast(int, seed)] * len(prompts)
        if len(seeds) != len(prompts):
            raise TenonError(
                f"There are {len(prompts)} prompts but {len(seeds)} seeds. Give one seed, or one for each."
            )
        shared = {"max_tokens": max_tokens, "temperature": temperature, "stop": stop, "ignore_eos": ignore_eos}
        requests = [
            self._request(self._ids(one), {**shared, **options, "seed": its_seed})
            for one, its_seed in zip(prompts, seeds, strict=True)
        ]
        completions = self._complete([(request, None) for request in requests])
        return completions if many else completions[0]

    def chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        think: bool | None = None,
        **options: Unpack[AllOptions],
    ) -> Completion:
        """Answers OpenAI-style messages. `think=False` asks a reasoning model to answer at once."""
        return self._complete([self._chat_job(messages, tools, think, options)])[0]

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        think: bool | None = None,
        **options: Unpack[AllOptions],
    ) -> Generator[Piece, None, None]:
        """Yields a reply as it is made. Bad input is refused at once; closing or dropping the stream cancels it."""
        given = prompt_or_messages
        if _is_list(given) and len(given) > 0 and isinstance(given[0], Mapping):
            return self._stream(*self._chat_job(cast(Messages, given), tools, think, options))
        if tools is not None or think is not None:
            raise TenonError("tools and think are for the chat template. Pass messages instead of a raw prompt.")
        return self._stream(self._request(self._ids(given), options), None)

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer]) -> NDArray[np.float32]:
        """[len(token_ids), vocab]: row i scores the token after the first i + 1, by the kernels that generate."""
        if isinstance(token_ids, str):
            raise TenonError("logits takes token ids, not text. Use llm.tokenizer.encode(text).")
        tokens, vocab = self._ids(token_ids), self._loaded.model.vocab
        machine.require_memory(4 * len(tokens) * vocab, "These logits need", "Score a shorter text.")
        logits = np.empty((len(tokens), vocab), np.float32)
        request = Request(tokens, len(tokens), logits=logits)
        try:
            self._engine.submit(request)
            while not request.finish_reason:
                self._engine.advance()
        finally:
            self._engine.cancel(request)
        return logits

    def close(self) -> None:
        """Gives back the model's memory and threads. Open streams end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ids(self, prompt: object) -> list[int]:
        """The only way in for token ids, so none that is out of range reaches a kernel."""
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_prompt(prompt)
        elif not _is_list(prompt):
            raise TenonError(f"A prompt is a text or a list of token ids, not {type(prompt).__name__}.")
        ids = prompt.tolist() if isinstance(prompt, np.ndarray) else list(cast(Sequence[Any], prompt))
        if not ids:
            raise TenonError("The prompt is empty. Give it at least one token.")
        if len(ids) > self._context:
            raise TenonError(
                f"The prompt has {len(ids)} tokens, but the context holds {self._context}. "
                "Shorten the prompt, or load the model with a larger context."
            )
        vocab = self._loaded.model.vocab
        for token in ids:
            if type(token) is not int or not 0 <= token < vocab:
                require("A token id", token, 0, vocab - 1, whole=True)
        return [int(token) for token in ids]

    def _chat_job(self, messages: Messages, tools: Any, think: bool | None, options: Mapping[str, Any]) -> Job:
        tokenizer = self.tokenizer
        assert self._template
        ids = self._ids(self._template.encode(messages, tools, **({} if think is None else {"enable_thinking": think})))
        splitter = ReasoningSplitter(tokenizer.decode(ids[-8:]))
        return self._request(ids, options, tokenizer.strips_first_space), splitter

    def _request(self, ids: list[int], options: Mapping[str, Any], strip_space: bool = False) -> Request:
        if unknown := options.keys() - AllOptions.__annotations__.keys():
            raise TenonError(
                f"There is no option {min(unknown)}. Choose from: {', '.join(AllOptions.__annotations__)}."
            )
        loaded = self._loaded
        given = {name: value for name, value in options.items() if value is not None}
        max_tokens, stop = given.pop("max_tokens", self._context), given.pop("stop", [])
        require("max_tokens", max_tokens, 0, math.inf, whole=True)
        stops = list(stop) if _is_list(stop) else [stop]
        if not all(isinstance(one, str) and one for one in stops):
            raise TenonError("stop must be a text or a list of texts, none of them empty.")
        end_ids = frozenset() if given.pop("ignore_eos", False) else loaded.end_ids
        sampling = dataclasses.replace(loaded.sampling, **{"seed": secrets.randbits(64), **given})
        sampling.check(loaded.model.vocab)
        text = TextStream(self.tokenizer.token_bytes, stops, strip_space) if loaded.tokenizer or stops else None
        limit = min(len(ids) + int(max_tokens), self._context)
        request = Request(ids, limit, Sampler(sampling, ids, loaded.model.vocab), end_ids, text)
        if limit == len(ids):
            request.finish_reason = "length"
        return request

    def _stream(self, request: Request, splitter: ReasoningSplitter | None) -> Generator[Piece, None, None]:
        try:
            self._engine.submit(request)
            yield from follow(self._engine, request, splitter)
        finally:
            self._engine.cancel(request)

    def _complete(self, jobs: list[Job]) -> list[Completion]:
        try:
            for request, _ in jobs:
                self._engine.submit(request)
            for request, _ in jobs:
                while not request.finish_reason:
                    self._engine.advance()
            return [cast(Completion, next(follow(self._engine, *job)).completion) for job in jobs]
        finally:
            for request, _ in jobs:
                self._engine.cancel(request)


def _is_list(x: object) -> bool:
    return x.ndim > 0 if isinstance(x, np.ndarray) else isinstance(x, Sequence) and not isinstance(x, str | bytes)
