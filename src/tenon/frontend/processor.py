"""From a call's arguments to requests: check the options, tokenise the prompt, compile the reply's format.

It all happens in the caller's thread, so a request that is bad, or slow to prepare, never touches the engine.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tenon.core.engine import Engine
from tenon.core.request import Request, Scoring
from tenon.core.sampling import Sampler
from tenon.errors import TenonError
from tenon.formats.text.tokenizer import Tokenizer
from tenon.frontend.batch import Prepare
from tenon.frontend.handle import RequestHandle
from tenon.frontend.logit_processors import CustomSampler
from tenon.frontend.multimodal import MultimodalProcessor
from tenon.frontend.params import RequestParams, check_options, reseeded
from tenon.frontend.prompt_logprobs import PromptLogprobs
from tenon.frontend.prompts import PromptBuilder, TokenizedPrompt, require_tokenizer
from tenon.frontend.reply_format import ReplyFormat, ReplyFormats
from tenon.frontend.request_hooks import hooks_salt, request_hooks
from tenon.load.model import Models
from tenon.media.sources import Access

if TYPE_CHECKING:
    from tenon.frontend.grammar import Compiler


class InputProcessor:
    """Turns calls into requests for one engine. Any number of threads may use it at once."""

    def __init__(self, engine: Engine, models: Models, context: int, multimodal: MultimodalProcessor) -> None:
        self._engine = engine
        self._loaded = models.target
        self._template = models.template
        self._hooks = models.hooks
        self._adapters = models.adapters
        self._plugins = models.plugins
        self._pooler = models.pooler
        self._context = context
        self._multimodal = multimodal
        takes_snapshots = engine.scheduler.prefix_cache.takes_snapshots
        self._prompts = PromptBuilder(models.target, context, multimodal, takes_snapshots)
        self._formats = ReplyFormats(models.target)

    def raw(self, prompt: object, options: Mapping[str, Any], n: int = 1) -> list[RequestHandle]:
        """Requests for `n` continuations of a text, or of token ids."""
        return self._raw(prompt, self._raw_params(options, n), n)

    def raw_batch(self) -> Prepare:
        """What prepares the raw prompts of one call. Neighbours that share their options have them checked once."""
        last: tuple[Mapping[str, Any], RequestParams] | None = None

        def prepare(prompt: object, options: Mapping[str, Any]) -> RequestHandle:
            nonlocal last
            if last and last[0] is options:
                params = reseeded(last[1]) if options.get("seed") is None else last[1]
            else:
                params = self._raw_params(options, 1)
                last = options, params
            return self._raw(prompt, params, 1)[0]

        return prepare

    def _raw_params(self, options: Mapping[str, Any], n: int) -> RequestParams:
        self.require_generator()
        return check_options(options, n, self._loaded, self._plugins, self._context, is_chat=False)

    def _raw(self, prompt: object, params: RequestParams, n: int) -> list[RequestHandle]:
        tokenized = TokenizedPrompt(self._prompts.token_ids(prompt))
        reply_format = self._formats.raw(params)
        return [self._handle(tokenized, params, reply_format, choice) for choice in range(n)]

    def chat(
        self, messages: object, tools: object, options: Mapping[str, Any], access: Access, n: int = 1
    ) -> list[RequestHandle]:
        """Requests for `n` replies to a chat's messages."""
        self.require_generator()
        if self._template is None:
            raise TenonError(f"{self._loaded.name} has no tokenizer, so it cannot chat. Give it token ids.")
        params = check_options(options, n, self._loaded, self._plugins, self._context, is_chat=True)
        tokenized = self._prompts.chat(self._template, messages, tools, params, access)
        reply_format = self._formats.chat(self._template, tokenized.ids, tools, params)
        return [self._handle(tokenized, params, reply_format, choice) for choice in range(n)]

    def require_generator(self) -> None:
        """Refuses an embedder or a reranker."""
        if self._pooler:
            raise TenonError(f"{self._loaded.name} cannot generate text. {self._pooler.usage}")

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Raises TenonError if it has none."""
        return require_tokenizer(self._loaded)

    def token_ids(self, prompt: object) -> list[int]:
        """The checked ids of a raw prompt."""
        return self._prompts.token_ids(prompt)

    def grammar_compiler(self) -> "Compiler":
        """The model's grammar compiler. Making it pauses every running reply, so a server asks for it early."""
        self.require_generator()
        return self._formats.grammar_compiler()

    def _handle(
        self, prompt: TokenizedPrompt, params: RequestParams, reply_format: ReplyFormat, choice: int
    ) -> RequestHandle:
        """Builds the request for one of a call's replies."""
        step_lock = self._engine.step_lock
        request = Request(
            tokens=prompt.ids.copy(),
            max_length=min(len(prompt.ids) + params.max_tokens, self._context),
            end_ids=params.end_ids,
            detokenizer=reply_format.make_detokenizer(),
            priority=params.priority,
            last_message=prompt.last_message,
            hooks=request_hooks(self._hooks, step_lock, params.hooks, params.taps),
        )
        if params.cache_salt:
            request.add_salt("cache_salt", params.cache_salt.encode())
        if request.hooks:
            request.add_salt("hooks", hooks_salt(request.hooks))
        self._adapters.choose(request, params.adapter)

        if request.max_length > len(prompt.ids):
            request.sampler = self._sampler(prompt, params, reply_format, choice)
            if params.user_sampling:
                request.custom_sampler = CustomSampler(params.user_sampling, request.sampler, step_lock)
            if params.user_sampling or (request.hooks and request.hooks.watchers):
                request.sampler.needs_last_token = True  # or the user's code would see a step past the reply's end

        prompt_logprobs = None
        if params.prompt_logprobs is not None:
            collector = PromptLogprobs(request, params.prompt_logprobs)
            prompt_logprobs = collector.logprobs
            if len(prompt.ids) > 1:
                request.scoring = Scoring(len(prompt.ids) - 1, collector.add)

        if request.sampler or request.scoring:  # a request that only counts tokens should load no encoder
            request.media = self._multimodal.media_items(prompt.spans, params.cache_salt)
        else:
            request.finish_reason = "length"
        return RequestHandle(
            self._engine,
            request,
            reader=reply_format.make_reader(),
            wants_logprobs=params.wants_logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def _sampler(
        self, prompt: TokenizedPrompt, params: RequestParams, reply_format: ReplyFormat, choice: int
    ) -> Sampler:
        sampling = params.sampling
        return Sampler(
            dataclasses.replace(sampling, seed=_seed_of_choice(sampling.seed, choice)) if choice else sampling,
            prompt.ids,
            self._loaded.model.vocab,
            constraint=reply_format.constraint.copy() if reply_format.constraint else None,
            bias=params.bias,
            end_ids=params.end_ids,
            min_tokens=params.min_tokens,
        )


def _seed_of_choice(seed: int, choice: int) -> int:
    """The seed of a call's later reply. With seed + choice, one seed's second reply would be the next's first."""
    return int.from_bytes(hashlib.sha256(f"{int(seed) % 2**64} {choice}".encode()).digest()[:8])
