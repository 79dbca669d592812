"""What a tokenizer's files say, in one form, and the two kinds of BPE that we assemble from a bare list of tokens."""

import base64
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from tenon.formats.text import deferred_merges
from tenon.formats.text.deferred_merges import SPACE_MARK, DeferredMerges, MergesFor, Pairs, ids_of, pairs_of

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_OF_CHARACTER = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))
CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}

# These frame a turn or its parts, so a message must never produce them, yet some releases do not mark them as special.
TURN_MARKERS = frozenset({
    "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "<|im_start|>", "<|im_end|>", "<start_of_turn>",
    "<end_of_turn>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<｜User｜>", "<｜Assistant｜>",
    # Gemma 4
    "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", '<|"|>',
    # GPT-OSS
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>",
    # Inkling
    "<|message_system|>", "<|message_user|>", "<|message_model|>", "<|message_tool|>", "<|end_message|>",
    "<|content_text|>", "<|content_thinking|>", "<|content_xml|>", "<|unused_200024|>", "<|content_invoke_tool_json|>",
    "<|content_invoke_tool_text|>", "<|content_model_end_sampling|>",
    # Around and in place of images and audio
    "<image>", "<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>", "<image_soft_token>",
    "<|image>", "<|image|>", "<image|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|content_image|>",
    "<|content_audio_input|>", "<|audio_end|>", "<|unused_200053|>", "<|unused_200054|>",
})  # fmt: skip

# The types of token, in SentencePiece's numbering, which GGUF took over.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Alphabet(Enum):
    """How a token's entry in the vocabulary stands for bytes."""

    BYTE_LEVEL = "one printable character for each byte"
    SENTENCEPIECE = "text, with a mark for each space, or <0xNN> for a single byte"
    WORDS = "a whole word, to be written after a space"
    WORDPIECE = "the same, or with ## before it, the rest of a word"


@dataclass(frozen=True)
class Control:
    """A token that structures a prompt and is no part of any text."""

    id: int
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False  # ... and after it


def reply_ends(named: Iterable[int], controls: Mapping[str, Control]) -> frozenset[int]:
    """The end tokens that files name, set right for GPT-OSS: its `<|end|>` closes a message of a reply that goes on."""
    ends = set(named)
    if {"<|return|>", "<|call|>", "<|end|>"} <= controls.keys():
        ends |= {controls["<|return|>"].id, controls["<|call|>"].id}
        ends.discard(controls["<|end|>"].id)
    return frozenset(ends)


@dataclass
class Vocabulary:
    """All that is read from a tokenizer's files."""

    backend: tokenizers.Tokenizer  # turns plain text into ids
    alphabet: Alphabet
    entry: Callable[[int], str | None]  # id -> the token as the vocabulary writes it
    controls: dict[str, Control]
    literals: dict[int, str]  # tokens that are not written in the alphabet: added ones, and "" for padding
    strips_first_space: bool = False  # encoding puts a space before the text, so decoding takes one away
    needs_first_space: bool = False  # ... and the backend leaves adding that space to its caller
    bos_id: int | None = None
    adds_bos: bool = False
    end_ids: frozenset[int] = frozenset()
    named_tokens: dict[str, str] = field(default_factory=dict)  # "bos_token": "<s>", ...
    chat_templates: dict[str, str] = field(default_factory=dict)  # "default", "tool_use", ...
    deferred: DeferredMerges | None = None  # if set, the backend encodes only within its `ready_for`


@dataclass(frozen=True)
class SplitRule:
    """How byte-level BPE cuts text into words before merging. Each pattern cuts the pieces of the one before."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, whatever the merges would give
    nfc: bool = False
    adds_bos: bool = False  # for files that do not say


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = r"\s*[\r\n]+"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_GPT2 = _any_of(_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
_LLAMA3 = _any_of(f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _LINES, _SPACES)
_QWEN2 = _any_of(f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _LINES, _SPACES)
_QWEN35 = _any_of(
    f"(?i:{_CONTRACTION})", _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _LINES, _SPACES
)
_TEKKEN = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*", _LINES, _SPACES
)
_O200K = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?", f"{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?", r"\p{N}{1,3}",
    _SYMBOLS + r"[\r\n/]*", _LINES, _SPACES,
)  # fmt: skip
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _LINES, _SPACES
)
_KIMI = _any_of(
    r"\p{Han}+",
    _O200K.replace(_UPPER, _UPPER[:-1] + r"&&[^\p{Han}]]")
    .replace(_LOWER, _LOWER[:-1] + r"&&[^\p{Han}]]")
    .replace("/", ""),
)
_SEED = _any_of(f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+", _LINES, _SPACES)
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"  # as DeepSeek's first models have it, with all scripts from Samaritan on
# DeepSeek LLM's letters are those with a case. It leaves out Armenian's small ones, most of Georgian, and rarer ones.
_LEFT_OUT = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
_LEFT_OUT += "\U00010500-\U000107ff\U00010d00-\U00010dff\U00016000-\U0001dfff"
_DEEPSEEK_LLM = (
    r"[\r\n]", rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+$", _CJK, r"\p{N}",
)  # fmt: skip
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"

# By the names that GGUF files give them.
SPLIT_RULES = {
    "gpt-2": SplitRule((_GPT2,)),
    "smollm": SplitRule((r"\p{N}", _GPT2)),
    "llama-bpe": SplitRule((_LLAMA3,), whole_words=True, adds_bos=True),
    "qwen2": SplitRule((_QWEN2,), nfc=True),
    "qwen35": SplitRule((_QWEN35,), nfc=True),
    "tekken": SplitRule((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o": SplitRule((_O200K,), whole_words=True),
    "deepseek-v3": SplitRule((r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK)),
    "dbrx": SplitRule((_LLAMA3,)),
    "glm4": SplitRule((_LLAMA3,), whole_words=True),
    "stablelm2": SplitRule((_QWEN2,)),
    "minimax-m2": SplitRule((_O200K,)),
    "kimi-k2": SplitRule((_KIMI,), whole_words=True),
    "seed-coder": SplitRule((_SEED,)),
    "minicpm5": SplitRule((r"\p{N}{1,3}", _LLAMA3), whole_words=True),
    "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": SplitRule(_DEEPSEEK_LLM),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "bloom": SplitRule((_BLOOM,)),
    "viking": SplitRule((_BLOOM, r"\p{N}")),
}
# Other names for those rules
ALIASES = {
    "gpt-2": (
        "phi-2",
        "mpt",
        "olmo",
        "jais",
        "trillion",
        "granite-docling",
        "gigachat",
        "a.x-4.0",
        "mellum",
        "exaone4",
    ),
    "smollm": ("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"),
    "dbrx": ("smaug-bpe", "chatglm-bpe"),
    "glm4": ("glm5",),
    "qwen2": ("deepseek-r1-qwen", "kormo", "megrez", "f2llmv2"),
    "stablelm2": ("hunyuan", "solar-open", "grok-2", "bailingmoe", "bailingmoe2", "llada-moe"),
    "gpt-4o": ("inkling", "llama4", "kanana2", "talkie"),
    "deepseek-v3": ("joyai-llm", "hunyuan-dense", "hy_v4"),  # the first is the name in DeepSeek-V4's files
    "bloom": ("poro-chat", "gpt3-finnish"),
}
SPLIT_RULES |= {alias: SPLIT_RULES[name] for name, aliases in ALIASES.items() for alias in aliases}


def byte_level_vocabulary(
    tokens: Sequence[str], types: Sequence[int], merges: Iterable[str], rule: SplitRule
) -> Vocabulary:
    """GPT-2's kind of BPE."""
    backend = tokenizers.Tokenizer(models.BPE(ids_of(tokens), pairs_of(merges), ignore_merges=rule.whole_words))
    if rule.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    vocabulary = assemble(backend, Alphabet.BYTE_LEVEL, tokens, types)
    vocabulary.adds_bos = rule.adds_bos
    return vocabulary


def entries_and_merges(ranked: Iterable[str]) -> tuple[list[str], list[str]]:
    """For `byte_level_vocabulary`, from tiktoken's form: each token's bytes in base64, in the order of their merges."""
    tokens = [base64.b64decode(word, validate=True).decode("latin-1").translate(CHARACTER_OF_BYTE) for word in ranked]
    return tokens, [" ".join(pair) for pair in merges_of({token: -rank for rank, token in enumerate(tokens)})]


def sentencepiece_vocabulary(
    tokens: Sequence[str], types: Sequence[int], scores: Sequence[float], first_space: bool
) -> Vocabulary:
    """SentencePiece's BPE. A character that no token holds is written as its bytes."""
    mergeable = dict(itertools.compress(zip(tokens, scores, strict=True), map(NORMAL.__eq__, types)))

    def merges_for(some: Collection[str] | None) -> Pairs:
        return merges_of(mergeable if some is None else {token: mergeable[token] for token in mergeable.keys() & some})

    return character_vocabulary(tokens, types, merges_for, first_space)


def character_vocabulary(
    tokens: Sequence[str], types: Sequence[int], merges_for: MergesFor, first_space: bool
) -> Vocabulary:
    """SentencePiece's BPE with its merges given, as Gemma 4's are. Text is not cut into words first."""
    unknown = tokens[types.index(UNKNOWN)] if UNKNOWN in types else None
    longest = max(map(len, tokens), default=0)
    defers = len(tokens) >= deferred_merges.MIN_TOKENS and longest <= deferred_merges.MAX_TOKEN_CHARACTERS
    ids, merges = ({}, []) if defers else (ids_of(tokens), merges_for(None))
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    deferred = DeferredMerges(backend, tokens, merges_for, longest) if defers else None
    if deferred:
        deferred.name(itertools.compress(tokens, map(NORMAL.__ne__, types)))
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    vocabulary = assemble(backend, Alphabet.SENTENCEPIECE, tokens, types)
    vocabulary.strips_first_space = vocabulary.needs_first_space = first_space
    vocabulary.adds_bos = True
    vocabulary.deferred = deferred
    return vocabulary


def merges_of(scores: Mapping[str, float]) -> Pairs:
    """Merges for SentencePiece, which stores none: it joins the neighbours that make the token with the best score.

    It breaks ties, which are common among runs of spaces, from the left. Preferring the longer left half does the same.
    """
    ranked = [
        (-score, -cut, token[:cut], token[cut:])
        for token, score in scores.items()
        for cut in range(1, min(len(token), 256))  # real tokens are far shorter, and the work grows as the square
        if token[:cut] in scores and token[cut:] in scores
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def assemble(
    backend: tokenizers.Tokenizer, alphabet: Alphabet, tokens: Sequence[str], types: Sequence[int]
) -> Vocabulary:
    """The vocabulary of a backend that was made from `tokens`, whose `types` say which are not plain text."""
    controls: dict[str, Control] = {}
    literals: dict[int, str] = {}
    added = []
    for id in [id for id, kind in enumerate(types) if kind not in (NORMAL, BYTE)]:
        token = tokens[id]
        literals[id] = ""
        if types[id] == UNUSED or not token:
            continue
        if types[id] != USER_DEFINED or token in TURN_MARKERS:
            controls[token] = Control(id)
        elif alphabet is Alphabet.SENTENCEPIECE:
            literals[id] = token.replace(SPACE_MARK, " ")
            added.append(AddedToken(token, normalized=True))
        else:
            literals[id] = token
            added.append(AddedToken(token, normalized=False))
    backend.add_tokens(added)
    return Vocabulary(backend, alphabet, tokens.__getitem__, controls, literals)
