"""Checks a call's options, and fills in the model's defaults: from `options.py`'s dicts to `RequestParams`."""

import dataclasses
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenon.chat.structured.classes import schema_of
from tenon.chat.structured.values import Value
from tenon.core.sampling import MAX_LOGPROBS, Bias, Sampling
from tenon.errors import TenonError
from tenon.formats.text.tokenizer import check_text
from tenon.frontend.logit_bias import bias_of
from tenon.frontend.logit_processors import UserSampling, user_sampling
from tenon.frontend.options import ChatOptions, RawOptions
from tenon.load.plugins import Plugins
from tenon.load.reading import LoadedModel
from tenon.util.checks import require, require_flag
from tenon.util.sequences import is_list

if TYPE_CHECKING:
    from tenon.chat.structured.regex_cursor import Automaton

SAMPLING = frozenset(field.name for field in dataclasses.fields(Sampling)) - {"logit_bias"}
IMPLY_SAMPLING = frozenset({"top_k", "top_p", "min_p", "seed"})  # these would do nothing in a greedy reply
STRUCTURES = "json_schema", "regex", "grammar"
FLAGS = "ignore_eos", "parallel_tool_calls", "continue_final_message"
SHOWN_TO_TEMPLATE = "think", "reasoning_effort", "continue_final_message", "json_schema"


@dataclass(frozen=True)
class Structure:
    """The form that an answer must have."""

    option: str  # the one of STRUCTURES that asked for it
    lark: str
    answer: "Value | Automaton | None"  # what it allows, in a form whose states can be told apart


@dataclass(frozen=True)
class RequestParams:
    """A call's options, checked. All its replies share them."""

    sampling: Sampling
    bias: Bias
    user_sampling: UserSampling | None
    max_tokens: int
    min_tokens: int
    end_ids: frozenset[int]
    ignore_eos: bool
    stops: list[str]
    structure: Structure | None
    wants_logprobs: bool
    prompt_logprobs: int | None  # how many of the likeliest tokens to report at each of the prompt's positions
    cache_salt: str
    priority: int

    # As given. They are checked against the model's hooks and adapters.
    adapter: object
    hooks: object
    taps: object

    # For a chat. The template and its dialect check them further.
    template_variables: dict[str, Any]
    think: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool
    tool_choice: object
    parallel_tool_calls: bool | None


def check_options(
    options: Mapping[str, Any], n: int, loaded: LoadedModel, plugins: Plugins, context: int, *, is_chat: bool
) -> RequestParams:
    """Refuses any option that is unknown, misplaced or out of range."""
    given = _given(options, is_chat)
    require("n", n, 1, math.inf, whole=True)
    for name in FLAGS:
        require_flag(name, given.get(name, False))
    check_text(given.get("cache_salt", ""), "cache_salt")
    require("priority", given.get("priority", 0), -math.inf, math.inf, whole=True)
    require("max_tokens", given.get("max_tokens", 0), 0, math.inf, whole=True)
    require("min_tokens", given.get("min_tokens", 0), 0, given.get("max_tokens", math.inf), whole=True)
    require("thinking_budget", given.get("thinking_budget", 0), 0, math.inf, whole=True)
    require("prompt_logprobs", given.get("prompt_logprobs", 0), 0, min(MAX_LOGPROBS, loaded.model.vocab), whole=True)
    return RequestParams(
        sampling=_sampling(given, n, loaded),
        bias=bias_of(given.get("logit_bias", {}), loaded, owner=given.get("cache_salt", "")),
        user_sampling=user_sampling(given, plugins),
        max_tokens=int(given.get("max_tokens", context)),
        min_tokens=int(given.get("min_tokens", 0)),
        end_ids=_end_ids(given, loaded),
        ignore_eos=given.get("ignore_eos", False),
        stops=_stops(given),
        structure=_structure(given),
        wants_logprobs="logprobs" in given,
        prompt_logprobs=given.get("prompt_logprobs"),
        cache_salt=given.get("cache_salt", ""),
        priority=int(given.get("priority", 0)),
        adapter=given.get("adapter"),
        hooks=given.get("hooks"),
        taps=given.get("taps"),
        template_variables=_template_variables(given),
        think=given.get("think"),
        reasoning_effort=given.get("reasoning_effort"),
        thinking_budget=given.get("thinking_budget"),
        continue_final_message=given.get("continue_final_message", False),
        tool_choice=given.get("tool_choice"),
        parallel_tool_calls=given.get("parallel_tool_calls"),
    )


def reseeded(params: RequestParams) -> RequestParams:
    """The same options for another prompt, if they have no seed."""
    return dataclasses.replace(params, sampling=dataclasses.replace(params.sampling, seed=secrets.randbits(64)))


def _given(options: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
    """The options that are not None."""
    if unknown := options.keys() - {*ChatOptions.__annotations__, "tools"}:
        raise TenonError(f"There is no option {min(unknown)}. Choose from: {', '.join(ChatOptions.__annotations__)}.")
    given = {name: value for name, value in options.items() if value is not None}
    if not is_chat and (misplaced := given.keys() - RawOptions.__annotations__.keys()):
        raise TenonError(f"{min(misplaced)} is for the chat template. Pass messages instead of a raw prompt.")
    if "json_schema" in given:
        given["json_schema"] = schema_of(given["json_schema"])
    return given


def _sampling(given: dict[str, Any], n: int, loaded: LoadedModel) -> Sampling:
    """The call's sampling settings over the model's defaults."""
    settings = {name: given[name] for name in given.keys() & SAMPLING}
    if n > 1 or given.keys() & IMPLY_SAMPLING:
        settings.setdefault("temperature", loaded.sampling_temperature)
    settings.setdefault("seed", secrets.randbits(64))
    defaults = loaded.greedy if settings.get("temperature") == 0 else loaded.sampling
    sampling = dataclasses.replace(defaults, **settings)
    sampling.check(loaded.model.vocab)
    return sampling


def _end_ids(given: dict[str, Any], loaded: LoadedModel) -> frozenset[int]:
    """The tokens that end the reply. Those of `stop_token_ids` do so even with `ignore_eos`."""
    stop_ids = given.get("stop_token_ids", [])
    if not is_list(stop_ids):
        raise TenonError(f"stop_token_ids must be a list of token ids, not {stop_ids!r:.60}.")
    for token in stop_ids:
        require("A token id in stop_token_ids", token, 0, loaded.model.vocab - 1, whole=True)
    end_ids = frozenset(map(int, stop_ids))
    return end_ids if given.get("ignore_eos") else end_ids | loaded.end_ids


def _stops(given: dict[str, Any]) -> list[str]:
    stop = given.get("stop", [])
    stops = list(stop) if is_list(stop) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise TenonError("stop must be a text or a list of texts, none of them empty.")
    return stops


def _structure(given: dict[str, Any]) -> Structure | None:
    options = [name for name in STRUCTURES if name in given]
    if not options:
        return None
    if len(options) > 1:
        raise TenonError(f"A reply can have only one structure. Choose between {' and '.join(options)}.")
    from tenon.frontend.grammar import grammar_of  # llguidance is imported by the first request that needs it

    [option] = options
    return Structure(option, *grammar_of(option, given[option], owner=given.get("cache_salt", "")))


def _template_variables(given: dict[str, Any]) -> dict[str, Any]:
    variables = given.get("template_options", {})
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise TenonError("template_options must be a dict from the names of a template's variables to their values.")
    if reserved := variables.keys() & {"self", "messages", "tools"}:
        raise TenonError(f"template_options cannot set {min(reserved)}. Remove it.")
    return {**variables, **{name: given[name] for name in SHOWN_TO_TEMPLATE if name in given}}
