"""The GGUF format: a header of typed metadata, a list of tensors, then their aligned data. All is little-endian.

The gguf package's reader makes an array for every token and believes every count, so it is too slow and too trusting
for start-up. Here each count is checked against the file's size, and a limit, before anything is allocated for it.
"""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from tenon.errors import TenonError
from tenon.formats.files import gguf_names
from tenon.formats.files.model_file import Entry, ModelFile, quote
from tenon.formats.weight import Weight

# Several times what any real model needs: the largest vocabularies come to 1.5 million items in 20 MB.
MAX_HEADER_BYTES = 1 << 28
MAX_ITEMS = 1 << 23  # in all the arrays together
MAX_ENTRIES = 1 << 18  # keys, and tensors
MAX_DIMENSIONS = 4
STRING_WINDOW_BYTES = 1 << 16
STRINGS_BETWEEN_WINDOWS = 64  # so that a list of odd ones does not cost a window each
READ_AHEAD_BYTES = 1 << 20, 1 << 22  # at first, and at most
LENGTHS_AS_ZEROS = bytes.maketrans(b"\xff", b"\0")

# The types of metadata: numbers, by their letter in the struct module, then the two others.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9

# The common types of tensors. We ask the gguf package about the rest.
FORMATS = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 10: "q2_k", 11: "q3_k", 12: "q4_k",
    13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs", 30: "bf16", 39: "mxfp4",
}  # fmt: skip


def read_metadata(path: Path) -> dict[str, Any]:
    """A model's metadata, with arrays as lists. Of a split model, only the first part needs to be there."""
    return _first_part(Path(path)).metadata


def open_model(path: Path) -> tuple[Path, dict[str, Any], dict[str, Weight]]:
    """The first file, the metadata and the weights of the model that `path` is, or is any part of."""
    first = _first_part(path)
    weights = first.read_tensors()
    _, count = first.part()
    for number in range(1, count):
        part = _sibling(first, number)
        more = part.read_tensors()
        if repeated := more.keys() & weights.keys():
            raise part.file.damaged(f"tensor {quote(min(repeated))} is in an earlier part too")
        weights |= more
    expected = first.metadata.get("split.tensors.count", len(weights))
    if count > 1 and expected != len(weights):
        raise TenonError(
            f"The parts of {path} hold {len(weights)} tensors instead of {quote(expected)}. "
            "They may be of different versions: download them all again."
        )
    return first.file.path, first.metadata, weights


def read_header(file: ModelFile) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The metadata and the weights of one file, which may be a part of a model."""
    header = _Header(file)
    return header.metadata, header.read_tensors()


def _first_part(path: Path) -> "_Header":
    header = _Header(ModelFile(path))
    number, _ = header.part()
    return header if number == 0 else _sibling(header, 0)


def _sibling(known: "_Header", number: int) -> "_Header":
    """Another part of the same split model, counting from 0. Only the files' names lead from one to the next."""
    path = known.file.path
    known_number, count = known.part()
    names = gguf_names.parts(path.name)
    if len(names) != count or names[known_number] != path.name:
        raise TenonError(
            f"{path} is part {known_number + 1} of {count}, but its name does not say so, and the other parts cannot "
            f"be found. Give it back its name, which ends in -{known_number + 1:05}-of-{count:05}.gguf."
        )
    other = path.with_name(names[number])
    if not other.exists():
        raise TenonError(f"{other} is missing. Download all {count} parts of the model into one folder.")
    header = _Header(ModelFile(other))
    if header.part() != (number, count):
        raise header.file.damaged(f"it is not part {number + 1} of {count}, as its name says")
    return header


class _Header:
    """Walks through one file's header: the metadata at once, and then the list of tensors if it is asked for."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._buffer = b""  # the piece of the file that was read last
        self._buffer_start = 0
        self._position = 0
        self._items_left = MAX_ITEMS
        self._check_signature()
        self._tensor_count = self._count("tensors", MAX_ENTRIES, min_bytes_each=24)
        self.metadata: dict[str, Any] = {}
        for _ in range(self._count("keys", MAX_ENTRIES, min_bytes_each=13)):
            key = self._string()
            if key in self.metadata:
                raise self.file.damaged(f"it has two keys named {quote(key)}")
            self.metadata[key] = self._value(key)

    def part(self) -> tuple[int, int]:
        """Which part this file is, from 0, and of how many. A file merged from parts says 0 of 0."""
        number, count = self.metadata.get("split.no", 0), self.metadata.get("split.count", 0)
        if type(number) is not int or type(count) is not int or not 0 <= number < max(count, 1):
            raise self.file.damaged(f"it claims to be part number {quote(number)} of {quote(count)}")
        return number, max(count, 1)

    def read_tensors(self) -> dict[str, Weight]:
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self.file.damaged(f"its general.alignment, {quote(alignment)}, is not a power of two")
        entries = [self._tensor(alignment) for _ in range(self._tensor_count)]
        padding = -self._position % alignment
        return self.file.weights(entries, data_start=self._position + padding)

    def _check_signature(self) -> None:
        path = self.file.path
        signature = self._take(4)
        if signature != b"GGUF" and (path.name.startswith("sha256-") or "manifests" in path.parts):
            raise TenonError(
                f"{path} is one of Ollama's files, but not a model's weights. "
                "Give the blob that `ollama show --modelfile NAME` names after FROM."
            )
        if signature != b"GGUF":
            raise TenonError(
                f"{path} is not a GGUF file: it does not start with 'GGUF'. Download it again, or if the model is in "
                "safetensors, give its folder."
            )
        version = self._integer(4)
        if version in (2 << 24, 3 << 24):
            raise TenonError(f"{path} is a big-endian GGUF file. Use the model's ordinary, little-endian file.")
        if version not in (2, 3):
            raise TenonError(f"{path} is GGUF version {version}. Use a file of version 2 or 3, which Tenon reads.")

    def _tensor(self, alignment: int) -> Entry:
        name = self._string()
        dimensions = self._integer(4)
        if dimensions > MAX_DIMENSIONS:
            raise self.file.damaged(f"tensor {quote(name)} claims {dimensions:,} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]  # GGUF puts the length of a row first
        format = self._format(name, self._integer(4))
        offset = self._integer(8)
        if offset % alignment:
            raise self.file.damaged(f"tensor {quote(name)} is not aligned to {alignment} bytes")
        return Entry(name, shape, format, offset)

    def _format(self, name: str, code: int) -> str:
        if code in FORMATS:
            return FORMATS[code]
        import gguf

        try:
            return gguf.GGMLQuantizationType(code).name.lower()
        except ValueError:
            raise TenonError(
                f"Tensor {quote(name)} of {self.file.path} has the unknown type {code}. Use a file of a common type, "
                "such as Q8_0 or Q4_K_M, or if the type is new, upgrade the gguf package."
            ) from None

    def _value(self, key: str) -> Any:
        kind = self._kind(key)
        if kind == STRING:
            return self._string()
        if kind != ARRAY:
            return self._numbers(NUMBERS[kind], 1)[0]
        kind = self._kind(key)
        if kind == ARRAY:
            raise self.file.damaged(f"{quote(key)} holds nested arrays, which no model uses")
        item_bytes = 8 if kind == STRING else struct.calcsize("<" + NUMBERS[kind])
        count = self._count(f"items in {quote(key)}", self._items_left, min_bytes_each=item_bytes)
        self._items_left -= count
        return self._strings(count) if kind == STRING else list(self._numbers(NUMBERS[kind], count))

    def _kind(self, key: str) -> int:
        kind = self._integer(4)
        if kind not in NUMBERS and kind not in (STRING, ARRAY):
            raise self.file.damaged(f"{quote(key)} has the unknown type {kind}")
        return kind

    def _count(self, what: str, limit: int, min_bytes_each: int) -> int:
        count = self._integer(8)
        if count > limit:
            raise self.file.damaged(f"it claims {count:,} {what}")
        if self._position + count * min_bytes_each > self.file.size:
            raise self.file.truncated(f"the list of {count:,} {what}")
        return count

    def _string(self) -> str:
        return self._take(self._integer(8)).decode(errors="replace")  # a few vocabularies hold broken UTF-8

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has up to a million, so they are taken a window at a time, and only the odd ones one by one."""
        strings: list[str] = []
        while len(strings) < count:
            start = self._position - self._buffer_start
            short, size = _short_strings(self._buffer[start : start + STRING_WINDOW_BYTES], count - len(strings))
            strings += short
            self._position += size
            if len(short) < STRINGS_BETWEEN_WINDOWS:
                strings += [self._string() for _ in range(min(count - len(strings), STRINGS_BETWEEN_WINDOWS))]
        return strings

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{letter}")
        return layout.unpack(self._take(layout.size))

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._buffer_start + len(self._buffer):
            self._read(start, self._position)
        return self._buffer[start - self._buffer_start : self._position - self._buffer_start]

    def _read(self, start: int, end: int) -> None:
        """Moves the buffer on to hold at least these bytes. A header does not state its length, so reads grow."""
        if end > self.file.size:
            raise self.file.truncated("the header")
        if end > MAX_HEADER_BYTES:
            raise self.file.damaged(f"it claims a header of at least {end:,} bytes")
        least, most = READ_AHEAD_BYTES
        wanted = min(max(end, start + min(max(start, least), most)), self.file.size, MAX_HEADER_BYTES)
        self._buffer_start, self._buffer = start, self.file.read(start, wanted - start).tobytes()


def _short_strings(window: bytes, most: int) -> tuple[list[str], int]:
    """The strings at the start of `window`, and their size, for as long as each has 1 to 255 bytes and none is zero.

    The zeros are then just the seven high bytes of each one's length.
    """
    data = np.frombuffer(window, np.uint8)
    zeros = np.flatnonzero(data == 0)
    sevens = zeros[: min(len(zeros) // 7, most + 1) * 7].reshape(-1, 7)
    starts = sevens[:, 0] - 1
    ends = starts + 8 + data[starts]
    is_length = (sevens[:, 6] == starts + 7) & (starts == np.append(0, ends)[:-1])
    count = max(int(np.append(is_length, False).argmin()) - 1, 0)  # the next length shows that a string has no zero
    size = int(starts[count]) if count else 0
    text = data[:size].copy()
    text[starts[:count]] = 0xFF  # which UTF-8 never has
    strings = text.tobytes().translate(LENGTHS_AS_ZEROS, delete=b"\0").decode(errors="replace").split("\0")[1:]
    return (strings, size) if len(strings) == count else ([], 0)
