"""Keeps a huge tokenizer.json of SentencePiece's kind in the cache, with its tokens and merges apart."""

import itertools
import re
from typing import Any

import orjson
import tokenizers

from tenon.formats.text import deferred_merges
from tenon.formats.text.deferred_merges import SPACE_MARK, DeferredMerges
from tenon.util import kernel_cache
from tenon.util.garbage import collector_paused

KIND = "tokenizers"
VERSION = b"2"
MIN_BYTES = 8_000_000
BYTE_FALLBACK = re.compile(rb'"byte_fallback":\s*true')
SPACES_AS_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


def deferred(data: bytes) -> tuple[tokenizers.Tokenizer, DeferredMerges, list[str]] | None:
    """The backend for a file with these bytes, with its model's tokens, if its merges can be put off."""
    if len(data) < MIN_BYTES or not BYTE_FALLBACK.search(data):
        return None
    key = kernel_cache.digest(VERSION + kernel_cache.digest(data).encode())
    if path := kernel_cache.find(KIND, key):
        entry = orjson.loads(path.read_bytes())
    else:
        try:
            with collector_paused():
                entry = _taken_apart(orjson.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError):  # the library will say what is wrong
            return None
        if entry is None:
            return None
        kernel_cache.store(KIND, key, orjson.dumps(entry))
    longest, settings, tokens, merges = entry
    backend = tokenizers.Tokenizer.from_str(settings)
    return backend, DeferredMerges(backend, tokens, deferred_merges.listed(merges), longest), tokens


def _taken_apart(settings: dict[str, Any]) -> tuple[int, str, list[str], list[str]] | None:
    """The longest token's length, the rest, the tokens and the merges, if a text's tokens are always pieces of it."""
    model, splitter = settings["model"], settings["pre_tokenizer"] or {"type": "Split"}
    has_options = any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")))
    if (
        model["type"] != "BPE"
        or has_options
        or settings["normalizer"] != SPACES_AS_MARKS
        or splitter["type"] != "Split"
    ):
        return None
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    added = {token["content"]: token["id"] for token in settings["added_tokens"]}
    ids = model["vocab"]
    tokens, longest = sorted(ids, key=ids.get), max(map(len, ids))
    numbers = dict(zip([*tokens, *(token for token in added if token not in ids)], itertools.count()))
    is_plain = ids.items() <= numbers.items() and added.items() <= numbers.items()
    if not is_plain or any(merge.count(" ") != 1 for merge in merges) or longest > deferred_merges.MAX_TOKEN_CHARACTERS:
        return None
    model |= {"vocab": added, "merges": [], "dropout": None}
    return longest, orjson.dumps(settings | {"truncation": None, "padding": None}).decode(), tokens, merges
