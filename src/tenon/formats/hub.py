"""Models on the Hugging Face hub: which files one needs, whether the cache has them all, and fetching the rest.

The cache is huggingface_hub's own, shared with other programs, so it may hold any subset of a repository. Only the
repository's list of files can tell a complete model from half of one, and we keep that list beside the files.
A complete model costs no request, and no import of the hub's client, which takes 0.4 s.
"""

import errno
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from tenon.errors import TenonError
from tenon.formats import gguf_names
from tenon.formats.model_file import quote, read_json, some
from tenon.formats.safetensors_file import INDEX, SINGLE, no_weights, read_index, stays_inside
from tenon.report import notice, size_text

LISTING_TIMEOUT_SECONDS = 10
COMMIT = re.compile(r"[0-9a-f]{40}")

WEIGHTS = (".safetensors", ".gguf")
# A model loads without these, but then it may not answer or stop as it should.
SETTINGS = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.json")
PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # how pictures and sounds are prepared
OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt", "tekken.json")  # tokenizer.json replaces them

Check = Callable[[dict[str, Any]], object]  # sees config.json before any weights are downloaded, and may refuse


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repository: str
    commit: str
    sizes: dict[str, int | None]  # every file that it has, downloaded or not: its bytes, where known

    @property
    def folder(self) -> Path:
        return _home(self.repository) / "snapshots" / self.commit

    def needed(self, tag: str | None, weights: bool) -> list[str]:
        """The files to have, small ones first. The shards join the list once their index is here."""
        has_safetensors = SINGLE in self.sizes or INDEX in self.sizes
        if tag or (gguf_names.models(self.sizes) and not has_safetensors):
            parts = gguf_names.parts(gguf_names.choose(self.repository, self.sizes, tag))
            return parts if weights else parts[:1]
        if weights and not has_safetensors:
            raise no_weights(self.repository, self.sizes)
        tokenizer = ("tokenizer.json",) if "tokenizer.json" in self.sizes else OLDER_TOKENIZERS
        names = [name for name in ("config.json", *SETTINGS, *EXTRAS, *tokenizer) if name in self.sizes]
        names += [name for name in self.sizes if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", name)]
        if not weights and not names:
            raise TenonError(f"{self.repository} has no config.json and no tokenizer. Choose a language model.")
        if not weights:
            return names
        if "config.json" not in names:
            raise TenonError(f"{self.repository} has no config.json. Choose a model in the layout of transformers.")
        if SINGLE in self.sizes:
            return [*names, SINGLE]
        shards = set(read_index(self.folder / INDEX).values()) if self.has(INDEX) else set()
        return [*names, INDEX, *sorted(shards)]

    def lacking_senses(self, tag: str | None, weights: bool) -> list[str]:
        """Missing files that only pictures and sounds need. Without them, the model still runs text."""
        if not weights:
            return []
        names = [name for name in PROCESSORS if name in self.sizes]
        if tag:
            model = gguf_names.choose(self.repository, self.sizes, tag)
            near = [name for name in self.sizes if os.path.dirname(name) in ("", os.path.dirname(model))]
            names = gguf_names.mmprojs(near, model)[:1]
        return [name for name in names if not self.has(name)]

    def has(self, name: str) -> bool:
        """Weights must have their full size too. Small files need not: people edit config.json in place."""
        path = self.folder / name
        if not path.is_file():
            return False
        return not name.endswith(WEIGHTS) or self.sizes.get(name) in (None, path.stat().st_size)

    def missing(self, tag: str | None, weights: bool) -> list[str]:
        return [name for name in self.needed(tag, weights) if not self.has(name)]

    def is_complete(self, tag: str | None, weights: bool) -> bool:
        try:
            return not self.missing(tag, weights)
        except TenonError:  # the repository may have gained what was asked for since we listed it
            return False

    def path(self, tag: str | None) -> Path:
        return self.folder / gguf_names.choose(self.repository, self.sizes, tag) if tag else self.folder


def fetch(repository: str, tag: str | None, weights: bool, check: Check | None) -> Path:
    """The folder or first GGUF file of a hub model, from the cache if all of it is there."""
    try:
        return _fetch(repository, tag, weights, check).path(tag)
    except OSError as error:
        raise _explain(repository, error) from error


def _fetch(repository: str, tag: str | None, weights: bool, check: Check | None) -> Snapshot:
    listed = _listed_snapshots(repository)
    for snapshot in listed:
        if snapshot.is_complete(tag, weights):
            if not constants.HF_HUB_OFFLINE:
                _add_senses(snapshot, tag, weights)
            return snapshot
    unlisted = _unlisted_snapshot(repository, tag, weights)
    if unlisted and (tag or not _in_doubt(unlisted)):
        return unlisted
    try:
        snapshot = _list_on_hub(repository)
    except TenonError as error:
        if unlisted:
            absent = ", ".join(_in_doubt(unlisted))
            notice(f"Using the cached {repository}. The hub could not be asked whether it also has {absent}.")
            return unlisted
        if listed and (missing := listed[0].missing(tag, weights)):
            raise TenonError(f"{error} The cached copy is incomplete: it lacks {some(missing)}.") from error
        raise
    _complete(snapshot, tag, weights, check)
    _add_senses(snapshot, tag, weights)
    return snapshot


# The cache


def _home(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _main_commit(repository: str) -> str | None:
    try:
        commit = (_home(repository) / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return commit if COMMIT.fullmatch(commit) else None


def _listed_snapshots(repository: str) -> list[Snapshot]:
    """The main branch as it was last seen, then as we saw it earlier: a newer commit does not spoil an older model."""
    home = _home(repository)
    paths = sorted(home.glob("tenon/*.json"), key=os.path.getmtime, reverse=True)
    if main := _main_commit(repository):
        paths.append(home / "trees" / f"{main}.json")  # recent versions of huggingface_hub keep a list too
        paths.sort(key=lambda path: path.stem != main)
    snapshots = []
    for path in paths:
        with suppress(TenonError, KeyError, TypeError, AttributeError):  # an absent or damaged list is made again
            sizes = {name: file["size"] for name, file in read_json(path)["files"].items()}
            snapshots.append(Snapshot(repository, path.stem, sizes))
    return snapshots


def _unlisted_snapshot(repository: str, tag: str | None, weights: bool) -> Snapshot | None:
    """What another program downloaded without leaving a list, if it looks like a whole model."""
    commit = _main_commit(repository)
    if commit is None or any(snapshot.commit == commit for snapshot in _listed_snapshots(repository)):
        return None
    folder = Snapshot(repository, commit, {}).folder
    snapshot = Snapshot(repository, commit, {path.relative_to(folder).as_posix(): None for path in folder.rglob("*")})
    if not snapshot.is_complete(tag, weights):
        return None
    if tag:  # a looser match may be the best only because the right file was never downloaded
        return snapshot if gguf_names.is_exactly(snapshot.needed(tag, weights)[0], tag) else None
    return snapshot if any(map(snapshot.has, ("tokenizer.json", "tokenizer.model", "merges.txt"))) else None


def _in_doubt(snapshot: Snapshot) -> list[str]:
    """Files that an unlisted snapshot may lack. huggingface_hub leaves a mark for those it asked for in vain."""
    marks = _home(snapshot.repository) / ".no_exist" / snapshot.commit
    names = ("config.json", "tokenizer.json", *SETTINGS)
    return [name for name in names if not snapshot.has(name) and not (marks / name).exists()]


def _remember(snapshot: Snapshot) -> None:
    home = _home(snapshot.repository)
    files = {name: {"size": size} for name, size in snapshot.sizes.items()}
    _write(home / "tenon" / f"{snapshot.commit}.json", json.dumps({"files": files}))


def _write(path: Path, text: str) -> None:
    """Atomically, since other processes may be reading. A read-only cache still serves what it holds."""
    temporary = path.parent.parent / f".{uuid.uuid4().hex}"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_text(text)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


# The network


def _list_on_hub(repository: str) -> Snapshot:
    if constants.HF_HUB_OFFLINE:
        raise TenonError(
            f"{repository} is not a folder here, nor wholly in the cache at {constants.HF_HUB_CACHE}, and "
            "HF_HUB_OFFLINE forbids downloads. Check the name, or unset HF_HUB_OFFLINE."
        )
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(repository, files_metadata=True, timeout=LISTING_TIMEOUT_SECONDS)
    except Exception as error:  # the client raises its own errors, its HTTP library's, and those of parsing
        raise _explain(repository, error) from error
    if not isinstance(info.sha, str) or not COMMIT.fullmatch(info.sha):
        raise _explain(repository, ValueError("its answer names no commit"))
    sizes = {file.rfilename: file.size for file in info.siblings or [] if stays_inside(file.rfilename)}
    return Snapshot(repository, info.sha, sizes)


def _complete(snapshot: Snapshot, tag: str | None, weights: bool, check: Check | None) -> None:
    """Download what is missing, all from one commit. Files come one by one in this thread, where Ctrl-C stops them."""
    _remember(snapshot)
    for _ in range(2):  # the first round may bring the index, which names the shards
        missing = snapshot.missing(tag, weights)
        if absent := [name for name in missing if name not in snapshot.sizes]:
            raise TenonError(f"{snapshot.repository} lacks {some(absent)} on the hub. Use another upload of it.")
        _check_room(snapshot, missing)
        for name in missing:
            if check and name.endswith(".safetensors"):
                check(read_json(snapshot.folder / "config.json"))
            _download(snapshot, name)
    # Other programs find the model by this, and `hf cache prune` deletes a commit that no branch names.
    _write(_home(snapshot.repository) / "refs" / "main", snapshot.commit)


def _add_senses(snapshot: Snapshot, tag: str | None, weights: bool) -> None:
    for name in snapshot.lacking_senses(tag, weights):
        try:
            _check_room(snapshot, [name])
            _download(snapshot, name)
        except TenonError as error:
            notice(f"Going on without {quote(name)}, which only pictures and sounds need. {error}")


def _check_room(snapshot: Snapshot, missing: list[str]) -> None:
    """Fail now, rather than at the end of a long download."""
    if len(list(snapshot.folder.parent.glob("*"))) > snapshot.folder.exists():
        return  # files that another commit shares are linked, not fetched, so the sum would be too high
    needed = sum(snapshot.sizes[name] or 0 for name in missing)
    free = shutil.disk_usage(next(path for path in snapshot.folder.absolute().parents if path.exists())).free
    if needed > free:
        raise TenonError(
            f"{snapshot.repository} needs {needed / 1e6:,.0f} MB more on the disk, but {constants.HF_HUB_CACHE} has "
            f"{free / 1e6:,.0f} MB free. Make room, or set HF_HOME to a folder on a larger disk."
        )


def _download(snapshot: Snapshot, name: str) -> None:
    from huggingface_hub import hf_hub_download

    if name.endswith(WEIGHTS) and not sys.stderr.isatty():  # a terminal gets the client's own bar
        size = f" ({size_text(count)})" if (count := snapshot.sizes[name]) else ""
        print(f"Downloading {quote(name)} of {snapshot.repository}{size} ...", file=sys.stderr, flush=True)
    has_wrong_size = (snapshot.folder / name).exists() and not snapshot.has(name)
    try:
        hf_hub_download(snapshot.repository, name, revision=snapshot.commit, force_download=has_wrong_size)
    except Exception as error:
        raise _explain(snapshot.repository, error) from error
    if not snapshot.has(name):
        raise TenonError(f"{name} of {snapshot.repository} did not arrive whole. Check the connection and try again.")


def _explain(repository: str, error: BaseException) -> TenonError:
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__  # the client wraps what really went wrong
    cache = constants.HF_HUB_CACHE
    code = getattr(error, "errno", None)
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        return TenonError(
            f"{repository} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return TenonError(
            f"There is no folder {repository} here, and the hub has no such model or refuses access to it. "
            "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
        )
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in detail:  # the Xet downloader gives only words
        return TenonError(
            f"The disk filled up while {repository} was being downloaded to {cache}. "
            "Make room, or set HF_HOME to a folder on a larger disk."
        )
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return TenonError(f"Cannot use the cache at {cache}: {detail}. Set HF_HOME to a folder that you can write to.")
    return TenonError(
        f"There is no folder {repository} here, and fetching it from {constants.ENDPOINT} failed ({detail}). "
        "Check the name and your network connection, then try again."
    )
