"""`LLM`: one model on one device, and the calls that users make of it."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tenon.config import EngineConfig
from tenon.core.ir.graph import Value
from tenon.errors import TenonError
from tenon.formats.files.saving import save
from tenon.formats.text.tokenizer import Tokenizer
from tenon.frontend.options import (
    ChatListOptions,
    ChatOptions,
    Floats,
    GenerateListOptions,
    Messages,
    Options,
    Prompt,
    RawOptions,
    Strengths,
    Tools,
    Watchers,
)
from tenon.frontend.outputs import Completion, Piece
from tenon.frontend.runtime import Runtime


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
        draft: str | os.PathLike[str] | None = "auto",
        tp: int = 1,
        kv_dtype: str | None = None,
        draft_tokens: int | None = None,
        *,
        draft_quant: str | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        hooks: Mapping[str, Mapping[str, Callable[[Value], Value]]] | None = None,
        taps: str | Sequence[str] | None = None,
        transforms: Mapping[str, Callable[[str, Floats], NDArray[Any] | None]] | None = None,
        plugins: Sequence[str | os.PathLike[str]] | None = None,
        gpu_memory: int | None = None,
        deterministic: bool = False,
        fp8_activations: bool = True,
        image_tokens: int | None = None,
        special_tokens: Sequence[str] | None = None,
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_bytes: int | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._runtime = Runtime(EngineConfig(**arguments))

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._runtime.context

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Raises TenonError if it has none."""
        return self._runtime.processor.tokenizer

    @property
    def taps(self) -> dict[str, int]:
        """The name and the width of each place where the activations can be read or changed, in their order."""
        return dict(self._runtime.hooks.taps)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a text is a sequence of texts too
        self, prompt: Prompt, max_tokens: int | None = ..., temperature: float | None = ..., seed: int | None = ...,
        stop: str | Sequence[str] | None = ..., ignore_eos: bool = ..., **options: Unpack[Options],
    ) -> Completion: ...  # fmt: skip

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., temperature: float | None = ...,
        seed: int | Sequence[int] | None = ..., stop: str | Sequence[str] | None = ..., ignore_eos: bool = ...,
        *, errors: Literal["raise"] = ..., **options: Unpack[GenerateListOptions],
    ) -> list[Completion]: ...  # fmt: skip

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., temperature: float | None = ...,
        seed: int | Sequence[int] | None = ..., stop: str | Sequence[str] | None = ..., ignore_eos: bool = ...,
        *, errors: Literal["return"], **options: Unpack[GenerateListOptions],
    ) -> list[Completion | TenonError]: ...  # fmt: skip

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Any:
        """Continues a text or a list of ids. A list of prompts runs as one batch, and gives a list."""
        named = {"max_tokens": max_tokens, "temperature": temperature, "stop": stop, "ignore_eos": ignore_eos}
        return self._runtime.generate_call(prompt, named | {"seed": seed} | options).run()

    @overload
    def chat(self, messages: Messages, tools: Tools | None = ..., **options: Unpack[ChatOptions]) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], tools: Tools | None = ..., *, errors: Literal["raise"] = ...,
        **options: Unpack[ChatListOptions],
    ) -> list[Completion]: ...  # fmt: skip

    @overload
    def chat(
        self, messages: Sequence[Messages], tools: Tools | None = ..., *, errors: Literal["return"],
        **options: Unpack[ChatListOptions],
    ) -> list[Completion | TenonError]: ...  # fmt: skip

    def chat(self, messages: Messages | Sequence[Messages], tools: Tools | None = None, **options: Any) -> Any:
        """Answers OpenAI-style messages. A list of conversations runs as one batch, and gives a list."""
        return self._runtime.chat_call(messages, options | {"tools": tools}).run()

    def stream(
        self, prompt_or_messages: Prompt | Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Yields a reply as it is made. Bad input is refused at once; closing or dropping the stream cancels it."""
        [handle] = self._runtime.prepare(prompt_or_messages, tools, options)
        return self._runtime.stream(handle)

    @overload
    async def agenerate(self, prompt: Prompt, **options: Unpack[RawOptions]) -> Completion: ...  # type: ignore[overload-overlap]

    @overload
    async def agenerate(self, prompt: Sequence[Prompt], **options: Any) -> list[Any]: ...

    async def agenerate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """`generate` for asyncio. Cancelling the task cancels its requests."""
        return await self._runtime.background.complete(lambda: self._runtime.generate_call(prompt, options))

    @overload
    async def achat(
        self, messages: Messages, tools: Tools | None = ..., **options: Unpack[ChatOptions]
    ) -> Completion: ...

    @overload
    async def achat(self, messages: Sequence[Messages], tools: Tools | None = ..., **options: Any) -> list[Any]: ...

    async def achat(self, messages: Messages | Sequence[Messages], tools: Tools | None = None, **options: Any) -> Any:
        """`chat` for asyncio. Cancelling the task cancels its requests."""
        options |= {"tools": tools}
        return await self._runtime.background.complete(lambda: self._runtime.chat_call(messages, options))

    def astream(
        self, prompt_or_messages: Prompt | Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Piece, None]:
        """`stream` for asyncio. Cancelling the task, or closing or dropping the stream, cancels the request."""
        return self._runtime.background.stream(lambda: self._runtime.prepare(prompt_or_messages, tools, options))

    def logits(
        self,
        token_ids: Sequence[int] | NDArray[np.integer],
        *,
        hooks: Strengths | None = None,
        taps: Watchers | None = None,
        adapter: str | None = None,
    ) -> Floats:
        """The logits after each token, [len(token_ids), vocab], from the same kernels that generate."""
        return self._runtime.logits(token_ids, hooks, taps, adapter)

    def embed(
        self,
        texts: str | Sequence[str] | Sequence[Sequence[int]],
        dimensions: int | None = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """An embedder's vectors, [len(texts), size], pooled and normed as its files say. One text gives one vector."""
        return self._runtime.embed(texts, dimensions, prompt, prompt_name, truncate)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """A reranker's score for each document, in their order. Higher is better."""
        return self._runtime.rerank(query, documents, prompt, prompt_name, truncate)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the checkpoint with its transforms, as transformers would. `quant`, hooks and adapters stay out."""
        if (checkpoint := self._runtime.loaded.checkpoint) is None:
            raise TenonError("A shape has no checkpoint to save. Load a model's own files.")
        save(checkpoint, folder)

    def close(self) -> None:
        """Gives back the model's memory and threads. Open streams end with an error."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def runtime_of(llm: LLM) -> Runtime:
    """The runtime behind an LLM, for the project's own benchmarks. It is not public."""
    return llm._runtime
