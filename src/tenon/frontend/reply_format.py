"""The format of a call's replies: the grammar that holds their tokens, and how those are read back as text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenon.chat.dialects.tools import call_check
from tenon.chat.structured.values import Value
from tenon.chat.template import ChatTemplate
from tenon.chat.thinking import wants_thinking
from tenon.core.detokenizer import Detokenizer
from tenon.core.sampling import Constraint
from tenon.errors import TenonError
from tenon.frontend.params import RequestParams
from tenon.frontend.prompts import require_tokenizer
from tenon.frontend.reply_reader import ReplyReader
from tenon.frontend.thinking_budget import ThinkingBudget
from tenon.load.reading import LoadedModel
from tenon.util.forking import ForkSafeLock

if TYPE_CHECKING:  # llguidance is imported by the first request that needs it
    from tenon.frontend.grammar import Compiler, Matcher


@dataclass(frozen=True)
class ReplyFormat:
    """What a call's replies share. Each needs a constraint, a detokenizer and a reader of its own, for their state."""

    constraint: Constraint | None  # at the reply's start, to be copied
    make_detokenizer: Callable[[], Detokenizer | None]
    make_reader: Callable[[], ReplyReader] = ReplyReader


class ReplyFormats:
    """Makes the reply formats of one model. Any number of threads may use it at once."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._compiler: Compiler | None = None
        self._compiler_lock = ForkSafeLock()

    def raw(self, params: RequestParams) -> ReplyFormat:
        """The format of a raw prompt's continuation, which is all content."""

        def make_detokenizer() -> Detokenizer | None:
            if self._loaded.tokenizer is None and not params.stops:
                return None
            return Detokenizer(require_tokenizer(self._loaded).token_bytes, params.stops)

        matcher = self._compile(params.structure.lark, params, has_other_brackets=False) if params.structure else None
        return ReplyFormat(matcher, make_detokenizer)

    def chat(self, template: ChatTemplate, prompt_ids: list[int], tools: object, params: RequestParams) -> ReplyFormat:
        """The format of a chat's reply: reasoning, then tool calls or an answer, in the template's dialect."""
        dialect = template.dialect
        prompt_tail = dialect.tail(prompt_ids)
        lark = dialect.grammar(
            prompt_tail,
            tools,
            tool_choice=params.tool_choice,
            parallel=params.parallel_tool_calls,
            answer_grammar=params.structure.lark if params.structure else None,
            think=wants_thinking(params.think, params.reasoning_effort),
        )
        is_forced = params.structure is not None or params.tool_choice not in (None, "auto", "none")
        if is_forced and params.continue_final_message:
            raise TenonError(
                "A grammar, a schema or a forced call holds a reply from its start, so it cannot continue a message. "
                "Leave out one of the two."
            )
        matcher = self._compile(lark, params, bool(tools) or dialect.writes_brackets) if lark else None
        make_parser = dialect.parser_factory(prompt_tail, None if params.tool_choice == "none" else tools, params.stops)
        check_call = call_check(tools, is_forced) if lark else None
        # A reply begins a text, so a space before it is the tokenizer's or the template's, and not the model's.
        is_spaced = require_tokenizer(self._loaded).strips_first_space or template.spaces_replies
        strip_space = is_spaced and not matcher and not params.continue_final_message

        def make_detokenizer() -> Detokenizer:
            # The engine needs a parser of its own to find stop strings: the reader's runs only when it is polled.
            ends = make_parser().stops_with if params.stops else None
            return Detokenizer(dialect.token_bytes, strip_space=strip_space, ends=ends)

        constraint: Constraint | None = matcher
        if (budget := params.thinking_budget) is not None and budget < params.max_tokens:
            may_call = bool(tools) and params.tool_choice != "none"
            if tags := dialect.reasoning_tags(prompt_tail, may_call):
                constraint = ThinkingBudget(budget, dialect, tags, self._loaded.model.vocab, matcher)
        return ReplyFormat(constraint, make_detokenizer, lambda: ReplyReader(make_parser(), check_call))

    def grammar_compiler(self) -> "Compiler":
        """The model's grammar compiler. The first call indexes the vocabulary, and holds the GIL meanwhile."""
        from tenon.frontend.grammar import Compiler

        with self._compiler_lock:
            if self._compiler is None:
                loaded = self._loaded
                self._compiler = Compiler(require_tokenizer(loaded), loaded.model.vocab, loaded.end_ids)
            return self._compiler

    def _compile(self, lark: str, params: RequestParams, has_other_brackets: bool) -> "Matcher":
        subject = params.structure.option if params.structure else "The grammar of the tools"
        answer = params.structure.answer if params.structure else None
        is_whole = params.structure is not None and lark == params.structure.lark
        if not is_whole and (has_other_brackets or not isinstance(answer, Value)):
            answer = None  # its beginning cannot be told
        matcher = self.grammar_compiler().compile(lark, subject, params.cache_salt, answer)
        if params.ignore_eos:
            raise TenonError("A structured reply ends where its grammar ends. Leave ignore_eos out.")
        return matcher
