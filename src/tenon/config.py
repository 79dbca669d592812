"""`EngineConfig`: all that says how a model is loaded and run. `LLM`'s arguments and the command's flags fill it in."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenon.errors import TenonError
from tenon.util.checks import require, require_flag

MAX_RANKS = 64
MAX_THREADS = 256
MAX_DRAFT_TOKENS = 31
DRAFT_CHOICES = "auto, own, mtp, ngram, a smaller model, or None"

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Flag:
    """How the command offers a setting. One whose default is True or False is a switch, and has no `metavar`."""

    help: str
    metavar: str | None = None  # N makes it a whole number, and SIZE a size in bytes
    repeated_as: str | None = None  # for a list: the flag that gives one item


def _setting(default: Any, help: str, metavar: str | None = None, repeated_as: str | None = None) -> Any:
    return field(default=default, metadata={"flag": Flag(help, metavar, repeated_as)})


@dataclass(frozen=True)
class EngineConfig:
    """How to load and run a model: see docs/python.md. What depends on the model or the device is checked later."""

    model: PathName
    device: str = _setting("auto", "auto, cpu, cuda or reference.", "NAME")
    quant: str | None = _setting(None, "Quantise on load: q8_0, q4_k, q4_0, ...", "FORMAT")
    context: int | None = _setting(None, "The most tokens in a prompt and its reply together.", "N")
    threads: int | None = _setting(None, "CPU threads. By default, one for each physical core.", "N")
    cache_bytes: int | None = _setting(None, "Memory for the KV cache: 2GB, say.", "SIZE")
    prefix_cache: bool = _setting(True, "Reuse the work on a prompt's start.")
    chat_template: str | None = _setting(None, "A Jinja chat template: its file, or its text.", "FILE|TEXT")
    draft: PathName | None = _setting("auto", "The drafter: auto, none, own, mtp, ngram or MODEL.", "NAME")  # noqa: RUF009
    tp: int = _setting(1, "GPUs, or CPU processes, to split the model between.", "N")
    kv_dtype: str | None = _setting(None, "Halves the KV cache: fp8 on a GPU, q8_0 on the CPU.", "TYPE")
    draft_tokens: int | None = _setting(None, "The most tokens that a drafter may propose in a step.", "N")
    draft_quant: str | None = _setting(None, "Quantise the draft MODEL: none, q8_0, q4_k, ...", "FORMAT")
    gpu_memory: int | None = _setting(None, "The most to take of a GPU: 24GB, say.", "SIZE")
    deterministic: bool = _setting(False, "On a GPU, give logits that do not depend on the batch.")
    fp8_activations: bool = _setting(True, "On a GPU, multiply FP8 weights in FP8, not in 16 bits.")
    image_tokens: int | None = _setting(None, "The most tokens that one image may take.", "N")
    special_tokens: Sequence[str] | None = _setting(
        None, "Let messages and replies hold this token.", "TEXT", repeated_as="--special-token"
    )
    prefix_cache_dir: PathName | None = _setting(None, "Keep the prefix cache in this folder too.", "DIR")  # noqa: RUF009
    prefix_cache_bytes: int | None = _setting(None, "The most to keep there; by default 20GB.", "SIZE")
    revision: str | None = _setting(None, "A hub model's branch, tag or commit.", "NAME")
    tokenizer: PathName | None = _setting(None, "Take the tokenizer and chat template from another.", "MODEL")  # noqa: RUF009
    plugins: Sequence[PathName] | None = _setting(
        None, "Run this Python file for the family, hooks or samplers in it.", "FILE", repeated_as="--plugin"
    )
    adapters: Mapping[str, PathName] | None = _setting(
        None, "A LoRA adapter that requests can choose by its NAME.", "NAME=PATH", repeated_as="--adapter"
    )

    # These name or hold Python functions, so they have no flag, and cannot go to another process.
    hooks: Mapping[str, Mapping[str, Callable[..., Any]]] | None = None
    taps: str | Sequence[str] | None = None
    transforms: Mapping[str, Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        require("tp", self.tp, 1, MAX_RANKS, whole=True)
        require_flag("prefix_cache", self.prefix_cache)
        require_flag("deterministic", self.deterministic)
        require_flag("fp8_activations", self.fp8_activations)
        for name, limit in ("threads", MAX_THREADS), ("draft_tokens", MAX_DRAFT_TOKENS), ("image_tokens", 2**20):
            if (count := getattr(self, name)) is not None:
                require(name, count, 1, limit, whole=True)
        for name in "cache_bytes", "gpu_memory", "prefix_cache_bytes":
            if (size := getattr(self, name)) is not None:
                require(name, size, 1, math.inf)
                object.__setattr__(self, name, int(min(size, 2**62)))  # so that 2e9 is a size too
        if not isinstance(self.revision, str | None) or not isinstance(self.tokenizer, str | os.PathLike | None):
            raise TenonError("revision must be a string, and tokenizer the name or path of a model.")
        self._check_prefix_cache_dir()
        if self.draft is not None and (not isinstance(self.draft, str | os.PathLike) or self.draft == ""):
            raise TenonError(f"draft is {self.draft!r:.60}. Choose {DRAFT_CHOICES}.")
        if self.adapters is not None:
            object.__setattr__(self, "adapters", _adapter_paths(self.adapters))
        if self.tp > 1 and self.adapters:
            raise TenonError("Adapters cannot be split between ranks. Leave tp out, or merge one into its base.")
        if self.tp > 1 and any(given is not None for given in (self.hooks, self.taps, self.transforms)):
            raise TenonError(
                "The ranks are separate processes, which cannot share the functions in hooks, taps or transforms. "
                "Leave tp out. A transformed model can be saved first, and then split."
            )

    def _check_prefix_cache_dir(self) -> None:
        folder = self.prefix_cache_dir
        if folder is None:
            if self.prefix_cache_bytes is not None:
                raise TenonError("prefix_cache_bytes limits the folder prefix_cache_dir. Give that too, or neither.")
        elif not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
            raise TenonError(f"prefix_cache_dir must be the path of a folder, not {folder!r:.60}.")
        elif not self.prefix_cache:
            raise TenonError("prefix_cache_dir keeps the prefix cache, which is switched off. Leave one of them out.")
        elif self.tp > 1:
            raise TenonError("The ranks cannot keep their pages on disk. Leave out prefix_cache_dir, or tp.")


def _adapter_paths(given: object) -> dict[str, PathName]:
    """From a dict, or from the texts of `--adapter`."""
    if isinstance(given, list) and all(isinstance(text, str) and "=" in text for text in given):
        paths = dict(text.split("=", 1) for text in given)
        if len(paths) < len(given):
            raise TenonError("Two adapters have one name. Give each its own.")
        given = paths
    if not isinstance(given, Mapping) or not all(isinstance(path, str | os.PathLike) for path in given.values()):
        raise TenonError("adapters must be a dict like {'a name': 'a folder or hub id'}. As a flag, write NAME=PATH.")
    if odd := [name for name in given if not (isinstance(name, str) and name.strip() and name.isprintable())]:
        raise TenonError(f"An adapter's name must be a line of text, not {odd[0]!r:.60}.")
    return dict(given)
