"""Text to ids, and ids to bytes, for any checkpoint.

The `tokenizers` library encodes plain text. Control tokens are found here instead, because a prompt may hold the same
marker twice, once written by the chat template and once quoted by a user, and only the first may become the token.
"""

import operator
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import AddedToken

from tenon.errors import TenonError
from tenon.formats.checkpoint import Checkpoint
from tenon.formats.folder_vocab import read_folder_vocabulary
from tenon.formats.gguf_file import read_metadata
from tenon.formats.gguf_vocab import read_gguf_vocabulary
from tenon.formats.locate import locate
from tenon.formats.vocab import SPACE_MARK, Spelling, Vocabulary

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))
_LONG_TEXT = 2048  # characters: about a millisecond of work
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Made by `load_tokenizer` or `tokenizer_of`. Any number of threads may use one at once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.controls = vocabulary.controls  # by their text
        self.end_ids = vocabulary.end_ids
        self.bos_id = vocabulary.bos_id
        self.adds_bos = vocabulary.adds_bos and vocabulary.bos_id is not None
        self.strips_first_space = vocabulary.strips_first_space
        self.named_tokens = vocabulary.named_tokens  # what a template calls bos_token, eos_token, ...
        self.chat_templates = vocabulary.chat_templates
        self.chat_template = vocabulary.chat_templates.get("default")

        self._vocabulary = vocabulary
        self._control_ids = frozenset(control.id for control in self.controls.values())
        self._control_lengths = sorted({len(marker) for marker in self.controls}, reverse=True)
        self._control_start = re.compile("|".join({re.escape(marker[0]) for marker in self.controls}) or "(?!)")
        self._bytes = dict.fromkeys(self._control_ids, b"")  # grows as tokens are met

        # The library sees a prompt whole, with this token, which nobody can guess, in each control token's place.
        # Encoding the texts between them one by one would treat each as the start of a prompt.
        self._gap = f"\0{secrets.token_hex(16)}\0"
        self._backend = vocabulary.backend
        self._backend.encode_special_tokens = True  # means: as plain text
        self._backend.add_tokens([AddedToken(self._gap, normalized=False)])
        self._gap_id = self._backend.token_to_id(self._gap) or 0
        self._unknown_id = self._backend.token_to_id(getattr(self._backend.model, "unk_token", None) or self._gap)
        self.size = self._gap_id  # it was given the first free id
        if self.size == 0 or self._backend.model.id_to_token(self._gap_id) is not None:
            raise ValueError("its ids do not count up from 0")
        if any(id >= self.size for id in (*self._control_ids, self.bos_id or 0)):
            raise ValueError("it names a special token that is not in its vocabulary")

    def encode(self, text: str) -> list[int]:
        """Plain text: no BOS is added, and the text of a control token stays text."""
        check_text(text)
        return self.encode_parts([text], [])

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt: control tokens are parsed, and it starts with one BOS if the model wants one."""
        check_text(text)
        return self.with_bos(self.encode_parts(*self.split(text)))

    def with_bos(self, ids: list[int]) -> list[int]:
        if not self.adds_bos or self.bos_id is None:
            return ids
        written = next((index for index, id in enumerate(ids) if id != self.bos_id), len(ids))
        return [self.bos_id, *ids[written:]]

    def find_controls(self, text: str) -> Iterator[tuple[int, str]]:
        """Each position at which a control token's text starts, with the longest such text. They may overlap."""
        for match in self._control_start.finditer(text):
            start = match.start()
            for length in self._control_lengths:
                if (marker := text[start : start + length]) in self.controls:
                    yield start, marker
                    break

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The n + 1 plain texts of a prompt, and the ids of the n control tokens between them."""
        texts, ids = [], []
        done = 0
        for start, marker in self.find_controls(text):
            if start < done:
                continue
            control = self.controls[marker]
            texts.append(text[done:start].rstrip() if control.lstrip else text[done:start])
            ids.append(control.id)
            done = start + len(marker)
            while control.rstrip and text[done : done + 1].isspace():
                done += 1
        return [*texts, text[done:]], ids

    def encode_parts(self, texts: list[str], control_ids: list[int]) -> list[int]:
        """Encode what `split` returns. Nothing in `texts` becomes a control token."""
        if self._vocabulary.needs_first_space:
            # SentencePiece opens every text with a space. After a control token, a template may have written it.
            texts = [" " + text if text and (n == 0 or text[0] != " ") else text for n, text in enumerate(texts)]
        controls = iter(control_ids)
        ids = []
        for id in self._run_backend(self._gap.join(texts)):
            if id == self._gap_id:
                ids.append(next(controls))
            elif id in self._control_ids and id != self._unknown_id:
                ids.extend(self._spell_out(id))
            else:
                ids.append(id)
        return ids

    def _spell_out(self, id: int) -> list[int]:
        """In some vocabularies ordinary merges lead to a control token. Its characters, kept apart, cannot."""
        entry = self._vocabulary.entry(id) or ""
        if len(entry) == 1:
            return [id]  # the vocabulary has no other way to write it
        ids = self._run_backend("".join(self._gap + character for character in entry))
        return [id for id in ids if id != self._gap_id]

    def _run_backend(self, text: str) -> list[int]:
        with _library_errors("The model's tokenizer cannot encode this text", "Check its tokenizer files."):
            if len(text) < _LONG_TEXT:
                ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
            else:  # only the batch calls release the GIL, which an engine in another thread needs
                ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens. Bytes that are not UTF-8 become U+FFFD."""
        try:
            data = b"".join([self.token_bytes(operator.index(id)) for id in ids])
        except TypeError as error:
            raise TenonError(f"Token ids must be a list of whole numbers: {error}.") from error
        return (data.removeprefix(b" ") if self.strips_first_space else data).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What a generated token adds to the reply, which may be part of a character.

        Nothing for a control token, or for an id past the last token: models pad their vocabulary to a round size.
        """
        data = self._bytes.get(id)
        if data is None:
            if id < 0:
                raise TenonError(f"{id} is not a token id. Ids count from 0.")
            if id >= self.size:
                return b""
            data = self._bytes[id] = self._read_token(id)
        return data

    def _read_token(self, id: int) -> bytes:
        vocabulary = self._vocabulary
        if id in vocabulary.literals:
            return vocabulary.literals[id].encode()
        entry = vocabulary.entry(id) or ""
        if vocabulary.spelling is Spelling.BYTE_LEVEL:
            try:
                return entry.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:  # an added token that was saved as an ordinary one
                return entry.encode()
        if vocabulary.spelling is Spelling.WORDS:
            return b" " + entry.encode()
        if byte := _BYTE_TOKEN.fullmatch(entry):
            return bytes.fromhex(byte[1])
        return entry.replace(SPACE_MARK, " ").encode()


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a hub id, a folder or a .gguf file. No weights are needed."""
    path = locate(model, weights=False)
    if path.is_dir():
        tokenizer = _build(path, lambda: read_folder_vocabulary(path))
    else:
        tokenizer = _build(path, lambda: read_gguf_vocabulary(read_metadata(path)))
    if tokenizer is None:
        raise TenonError(
            f"{os.fspath(model)} has no tokenizer. Name a folder with a tokenizer.json, or a GGUF with a vocabulary."
        )
    return tokenizer


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer. Such a model still works on ids."""
    if checkpoint.is_gguf:
        return _build(checkpoint.path, lambda: read_gguf_vocabulary(checkpoint.config))
    return _build(checkpoint.path, lambda: read_folder_vocabulary(checkpoint.path))


def check_text(text: object, what: str = "The text") -> None:
    if not isinstance(text, str):
        raise TenonError(f"{what} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TenonError(
            f"{what} is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X} at position "
            f"{error.start}. Check that it was read as UTF-8, and not cut inside a character."
        ) from None


def _build(path: Path, read: Callable[[], Vocabulary | None]) -> Tokenizer | None:
    with _library_errors(f"Cannot load the tokenizer of {path}", "Download or convert the model again."):
        vocabulary = read()
        return None if vocabulary is None else Tokenizer(vocabulary)


@contextmanager
def _library_errors(failure: str, remedy: str) -> Iterator[None]:
    """On bad files the library raises a bare Exception, or a Rust panic, which is not even that."""
    try:
        yield
    except (TenonError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        cause = f"the entry {error} is missing" if isinstance(error, KeyError) else str(error)[:300].rstrip(".")
        raise TenonError(f"{failure}: {cause}. {remedy}") from error
