"""One sequence on its way through the engine."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tenon.core.chunk import Rows, Sample
from tenon.core.detokenizer import Detokenizer
from tenon.core.kv_cache.block_table import BlockTables
from tenon.core.kv_cache.pool import page_key
from tenon.core.kv_cache.spec import PAGE_TOKENS
from tenon.core.multimodal.inputs import MediaItem
from tenon.core.sampling import Sampler
from tenon.errors import TenonError


@dataclass
class Scoring:
    """Asks for the logits of a prompt's first `rows` tokens, which a plain prefill never computes."""

    rows: int
    consume: Callable[[int, Rows], None]  # (first row, logits): each row once, in order
    rows_done: int = 0

    @property
    def is_done(self) -> bool:
        return self.rows_done == self.rows

    def add(self, logits: Rows, end: int) -> None:
        """Passes on the logits of the tokens before the position `end`."""
        self.consume(self.rows_done, logits)
        self.rows_done = end


@dataclass
class RequestHooks:
    """How a request changes or reads its activations: see hooks.py."""

    strengths: Rows | None = None  # [1, hooks]; None if all are 0
    watchers: dict[str, Callable[[Rows, range], Rows]] = field(default_factory=dict)  # by tap: (rows, positions)


@dataclass(eq=False)
class Request:
    """A prompt, its reply so far, and its place in the KV cache."""

    tokens: list[int]  # the prompt, then the reply so far
    max_length: int  # it ends when it has this many tokens
    sampler: Sampler | None = None  # None: nothing is generated
    end_ids: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None  # None if the checkpoint has no tokenizer
    prompt_tokens: int = field(init=False)

    # Its claim to a turn: see fair_share.py.
    client: str = ""  # on a server, stands for its API key
    call: Hashable = field(default_factory=object)  # the same for all that one call or one HTTP request asks for
    priority: int = 0  # the higher goes first

    # The scheduler's:
    computed: int = 0  # how many tokens are in the KV cache, or will be when the launched steps end
    tables: BlockTables = field(default_factory=BlockTables)
    batch_index: int = 0  # of its chunk, in the last batch that it was in

    # The prefix cache's:
    salt: bytes = b""  # stands for all else that keeps its pages apart: whose it is, its hooks and its adapter
    last_message: int = 0  # in a chat, a position shortly before the last message
    branch_points: set[int] = field(default_factory=set)  # positions that other prompts are likely to go on from
    _page_keys: list[bytes] = field(default_factory=list)

    # What a plain request does without:
    scoring: Scoring | None = None
    custom_sampler: Callable[[list[int], Rows], Sample] | None = None  # (tokens, logits), in place of the back end's
    hooks: RequestHooks | None = None
    adapter: int | None = None  # its LoRA, by number: see adapters.py
    media: list[MediaItem] = field(default_factory=list)  # in the order of their tokens

    # For its caller:
    thread: int = 0  # that submitted it
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str = ""  # for the user, if the reason is "error"
    cause: BaseException | None = None  # of that error, if the user's own code raised it
    logprobs: list[bytes] = field(default_factory=list)  # packed
    cached_tokens: int | None = None  # how much of the prompt the prefix cache supplied when it first ran
    drafted_tokens: int = 0  # that the model verified
    accepted_tokens: int = 0  # of `drafted_tokens`

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    def add_token(self, token: int, logprob: bytes | None) -> str | None:
        """Adds a sampled token to the reply, and returns the reason to finish if there is one."""
        assert self.sampler
        stops = token in self.end_ids or (self.detokenizer is not None and self.detokenizer.push(token))
        if logprob:
            self.logprobs.append(logprob)
        self.tokens.append(token)  # last, so that another thread which sees the token finds its text and its logprob
        if stops:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        self.sampler.observe(token)
        return None

    def page_keys(self, pages: int) -> list[bytes]:
        """The prefix cache's keys for at least its first so many pages, which must be full."""
        for page in range(len(self._page_keys), pages):
            previous = self._page_keys[-1] if page else self.salt
            for item in self.media:
                if item.start // PAGE_TOKENS == page:
                    previous += item.prefix_key
            self._page_keys.append(page_key(previous, self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]))
        return self._page_keys

    def add_salt(self, label: str, value: bytes) -> None:
        """Keeps its cached pages apart from those of requests with another `value`. No salt equals a page's key."""
        self.salt = b"salt" + hashlib.sha256(f"{self.salt.hex()} {label} {value.hex()}".encode()).digest()

    def set_error(self, error: BaseException) -> None:
        """Keeps what its caller will be told of `error`."""
        if isinstance(error, TenonError):
            self.error, self.cause = str(error), error.__cause__
        else:
            self.error, self.cause = repr(error), error

    def fail(self, message: str) -> None:
        """Ends it with an error, unless it has ended already."""
        if not self.finish_reason:
            self.error = message
            self.finish_reason = "error"

    def not_finite(self) -> TenonError:
        """The error for logits that hold NaN or infinity."""
        if self.hooks:
            return TenonError("With these hooks the logits are not finite numbers. Check or weaken them.")
        return TenonError("The model's logits are not finite numbers, so its weights are damaged. Download it again.")
