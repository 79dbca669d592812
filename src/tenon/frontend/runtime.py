"""`Runtime`: a model that is ready for requests. `LLM`, the server and the tools each hold one."""

import functools
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from tenon.config import EngineConfig
from tenon.core.engine import Engine
from tenon.core.request import Request, Scoring
from tenon.errors import TenonError
from tenon.frontend.batch import BatchCall
from tenon.frontend.embeddings import Embedder
from tenon.frontend.handle import RequestHandle
from tenon.frontend.multimodal import MultimodalProcessor
from tenon.frontend.options import Floats, is_batch, is_conversations, is_messages
from tenon.frontend.outputs import Completion, Piece
from tenon.frontend.processor import InputProcessor
from tenon.frontend.request_hooks import hooks_salt, request_hooks
from tenon.load.engine import build_engine, encoder_loader
from tenon.load.model import load_model
from tenon.media.sources import Access
from tenon.util import machine
from tenon.util.garbage import collector_paused
from tenon.util.sequences import is_list

if TYPE_CHECKING:  # asyncio is imported by the first call that needs it
    from tenon.frontend.background import BackgroundSteps


class Runtime:
    """A loaded model, its engine, and the processor that turns calls into requests. Any thread may use it."""

    def __init__(self, config: EngineConfig) -> None:
        models = load_model(config)
        self.config = config
        self.loaded = models.target
        self.hooks = models.hooks
        self._adapters = models.adapters
        self.adapters = config.adapters or {}  # by the names that a request's `adapter` may have
        self.engine, self.context = build_engine(config, models)
        self.encoders = encoder_loader(config, self.loaded, self.engine.backend.device_type)
        self.multimodal = MultimodalProcessor(self.loaded, self.context, self.encoders)
        self.processor = InputProcessor(self.engine, models, self.context, self.multimodal)
        self._embedder = Embedder(self.engine, self.loaded, models.pooler, self.context) if models.pooler else None
        self._finalizer = weakref.finalize(self, _close, self.engine, self.multimodal)
        self._finalizer.atexit = False  # the process's end frees everything, and need not wait for a step

    @functools.cached_property
    def background(self) -> "BackgroundSteps":
        """What runs the steps for coroutines."""
        from tenon.frontend.background import BackgroundSteps

        return BackgroundSteps(self.engine)

    def prepare(
        self,
        prompt_or_messages: object,
        tools: object = None,
        options: Mapping[str, Any] | None = None,
        *,
        access: Access | None = None,
        n: int = 1,
    ) -> list[RequestHandle]:
        """Checks a call, and makes a request for each of its `n` replies. No step waits for that; none is submitted."""
        if is_messages(prompt_or_messages):
            return self.processor.chat(prompt_or_messages, tools, options or {}, access or Access(), n)
        return self.processor.raw(prompt_or_messages, {**(options or {}), "tools": tools}, n)

    def complete(self, handles: Sequence[RequestHandle]) -> list[Completion]:
        """Runs requests together to their ends. If one fails, or Ctrl-C comes, the rest are cancelled."""
        try:
            for handle in handles:
                handle.submit(call=id(handles))
            return [handle.wait() for handle in handles]
        finally:
            for handle in handles:
                handle.cancel()

    def generate_call(self, prompts: object, options: Mapping[str, Any]) -> BatchCall:
        """Prepares the continuation of a raw prompt, or of each in a list."""
        with collector_paused():  # which would walk through the earlier prompts' tokens again and again
            return BatchCall(self.processor.raw_batch(), prompts, is_batch(prompts), options)

    def chat_call(self, conversations: object, options: Mapping[str, Any]) -> BatchCall:
        """Prepares the reply to a conversation, or to each in a list. `tools` is among the options."""

        def prepare(messages: object, own: Mapping[str, Any]) -> RequestHandle:
            return self.processor.chat(messages, own.get("tools"), {**own, "tools": None}, Access())[0]

        return BatchCall(prepare, conversations, is_conversations(conversations), options)

    def generate(self, prompts: Sequence[object], /, **options: Any) -> list[Completion]:
        """Continues raw prompts as one batch, for the project's own tools."""
        return cast(list[Completion], self.generate_call(prompts, options | {"progress": False}).run())

    def stream(self, handle: RequestHandle) -> Generator[Piece, None, None]:
        """Runs a request, and yields its reply as it is made. Closing or dropping the generator cancels it."""
        try:
            handle.submit()
            while not handle.done:
                if (piece := handle.poll()) is None:
                    self.engine.advance()
                else:
                    yield piece
        finally:
            handle.cancel()

    def logits(self, token_ids: object, hooks: object = None, taps: object = None, adapter: object = None) -> Floats:
        """The logits after each of some tokens, [len(token_ids), vocab]."""
        self.processor.require_generator()
        if isinstance(token_ids, str):
            raise TenonError("logits takes token ids, not text. Use llm.tokenizer.encode(text).")
        tokens = self.processor.token_ids(token_ids)
        vocab = self.loaded.model.vocab
        machine.require_memory(4 * len(tokens) * vocab, "These logits need", "Score a shorter text.")
        logits = np.empty((len(tokens), vocab), np.float32)

        def keep(first: int, rows: Floats) -> None:
            logits[first : first + len(rows)] = rows

        request = Request(tokens, max_length=len(tokens), scoring=Scoring(len(tokens), keep))
        request.hooks = request_hooks(self.hooks, self.engine.step_lock, hooks, taps)
        if request.hooks:
            request.add_salt("hooks", hooks_salt(request.hooks))
        self._adapters.choose(request, adapter)
        self.complete([RequestHandle(self.engine, request)])
        return logits

    def embedder(self, ranks: bool) -> Embedder:
        """What prepares texts to embed, or with `ranks` pairs to score. Refuses if the model does not do that."""
        name, wanted = self.loaded.name, "a reranker" if ranks else "an embedder"
        if self._embedder is None:
            example = "cross-encoder/ms-marco-MiniLM-L6-v2" if ranks else "sentence-transformers/all-MiniLM-L6-v2"
            raise TenonError(f"{name} is a language model, not {wanted}. Load one such as {example}.")
        if self._embedder.pooler.modules.is_reranker != ranks:
            raise TenonError(f"{name} is not {wanted}. {self._embedder.pooler.usage}")
        return self._embedder

    def embed(self, texts: Any, dimensions: int | None, prompt: object, prompt_name: object, truncate: bool) -> Floats:
        """A vector for a text, or for each in a list."""
        embedder, is_many = self.embedder(ranks=False), is_list(texts)
        embedder.require_dimensions(dimensions)
        vectors = embedder.run(embedder.texts(texts if is_many else [texts], prompt, prompt_name, truncate), dimensions)
        return vectors if is_many else vectors[0]

    def rerank(self, query: object, documents: object, prompt: object, prompt_name: object, truncate: bool) -> Floats:
        """A score for each document."""
        embedder = self.embedder(ranks=True)
        return embedder.run(embedder.pairs(query, documents, prompt, prompt_name, truncate))[:, 0]

    def close(self) -> None:
        """Gives back the model's memory and threads. Open streams end with an error."""
        self.engine.step_lock.refuse_inside_callback()
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(engine: Engine, multimodal: MultimodalProcessor) -> None:
    engine.close()
    multimodal.close()
