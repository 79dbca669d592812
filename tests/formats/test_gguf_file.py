"""GGUF files: what the gguf package writes opens, and what is damaged is refused."""

import os
import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from mutations import check_readable, mutated

from tenon.errors import TenonError
from tenon.formats.files import gguf_file
from tenon.formats.files.checkpoint import open_checkpoint
from tenon.formats.files.gguf_file import read_metadata
from tenon.formats.quant import blocks

MATRIX = np.arange(64, dtype=np.float32).reshape(2, 32)


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def small_model(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "é", ""])
    writer.add_token_scores([0.5, -1.0, 2.0])
    writer.add_eos_token_id(2)
    writer.add_sampling_temp(0.6)
    writer.add_tensor("a", MATRIX)
    writer.add_tensor("b", (MATRIX + 1).astype(np.float16))
    writer.add_tensor("c", gguf.quantize(MATRIX, Type.Q8_0), raw_dtype=Type.Q8_0)
    return writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def parts(path):
    save(small_model(path, split_max_tensors=1))
    return sorted(path.parent.iterdir())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([b"a", "é▁".encode(), b"\xe2\x96", b"x" * 255] * 5 + [b"", b"\0" * 7, b"y" * 256])))
def test_strings_taken_together_are_those_taken_one_by_one(items):
    stored = [struct.pack("<Q", len(item)) + item for item in items]
    usual = next((at for at, item in enumerate(items) if not 0 < len(item) < 256 or 0 in item), len(items))
    strings, size = gguf_file._short_strings(b"".join(stored), most=9)
    assert strings == [item.decode(errors="replace") for item in items[: len(strings)]]
    assert size == sum(map(len, stored[: len(strings)])) and min(usual - 1, 9) <= len(strings) <= min(usual, 9)


def test_a_byte_that_utf8_lacks_does_not_part_a_string():
    assert gguf_file._short_strings(3 * (struct.pack("<Q", 3) + b"a\xffb"), most=9) == ([], 0)


@pytest.mark.parametrize("read_ahead", [1, 1 << 20])
def test_metadata_of_every_type(path, monkeypatch, read_ahead):
    monkeypatch.setattr(gguf_file, "READ_AHEAD_BYTES", (read_ahead, 4 * read_ahead))
    values = {
        "uint8": 255, "int8": -128, "uint16": 65535, "int16": -32768, "uint32": 2**32 - 1, "int32": -(2**31),
        "uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.25, "float64": 0.1, "bool": True, "string": "日本\0語",
    }  # fmt: skip
    arrays = {"words": ["", "a b", "🙂" * 300, *map(str, range(2000))], "ids": [1, -2], "flags": [True, False]}
    writer = gguf.GGUFWriter(path, "llama")
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    for key, array in arrays.items():
        writer.add_array(key, array)
    save(writer)
    metadata = read_metadata(path)
    assert metadata == {"general.architecture": "llama"} | values | arrays
    assert metadata["bool"] is True
    assert open_checkpoint(path).weights == {}


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_every_type_opens_and_decodes_if_the_gguf_package_can(path, kind):
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 60, (2, 3, 2 * block_bytes), np.uint8)  # low bytes: finite scales
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", raw, raw_dtype=kind)
    save(writer)
    weight = open_checkpoint(path).weights["w"]
    assert blocks.SIZES[weight.format] == (block_values, block_bytes)
    assert (weight.format, weight.shape) == (kind.name.lower(), (2, 3, 2 * block_values))
    rows = raw.reshape(6, -1)[1:5]
    np.testing.assert_array_equal(weight.read(1, 5), rows)
    try:
        expected = rows.view(np.float64).astype(np.float32) if kind == Type.F64 else gguf.dequantize(rows, kind)
    except NotImplementedError:
        with pytest.raises(TenonError, match=f"cannot decode weights stored as {kind.name}"):
            weight.values()
    else:
        np.testing.assert_array_equal(weight.values(1, 5), expected)


def test_common_types_open_without_importing_gguf(path):
    save(small_model(path))
    script = (
        "import pathlib, sys; from tenon.formats.files.checkpoint import open_checkpoint\n"
        "weights = open_checkpoint(pathlib.Path(sys.argv[1])).weights\n"
        "print(sum(weight.nbytes for weight in weights.values()), 'gguf' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == f"{256 + 128 + 68} False\n"
    assert all(format in blocks.SIZES for format in gguf_file.FORMATS.values())


@pytest.mark.parametrize(("version", "alignment"), [(2, 32), (3, 8), (3, 4096)])
def test_versions_and_alignments(path, version, alignment):
    writer = small_model(path)
    writer.add_custom_alignment(alignment)
    save(writer)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    np.testing.assert_array_equal(open_checkpoint(path).weights["b"].values(), MATRIX + 1)


def test_sampling_defaults_and_end_tokens_are_respelled(path):
    writer = small_model(path)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.95)
    writer.add_sampling_min_p(0.05)
    writer.add_sampling_penalty_repeat(1.1)
    writer.add_eot_token_id(0)
    writer.add_eom_token_id(1)
    save(writer)
    checkpoint = open_checkpoint(path)
    assert checkpoint.is_gguf and checkpoint.config == read_metadata(path)
    assert checkpoint.generation == {
        "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1,
        "eos_token_id": [2, 0, 1],
    }  # fmt: skip


def test_settings_that_mean_none_are_dropped(path):
    writer = small_model(path)
    writer.add_sampling_top_k(-1)
    writer.add_eot_token_id(2)
    writer.add_eom_token_id(2**32 - 1)
    save(writer)
    assert open_checkpoint(path).generation == {"temperature": 0.6, "top_k": 0, "eos_token_id": [2]}


def test_any_part_opens_the_whole_model(parts):
    assert len(parts) == 3
    for part in parts:
        checkpoint = open_checkpoint(part)
        assert checkpoint.path == parts[0] and list(checkpoint.weights) == ["a", "b", "c"]
        assert read_metadata(part)["tokenizer.ggml.tokens"] == ["a", "é", ""]
        np.testing.assert_array_equal(checkpoint.weights["b"].values(), MATRIX + 1)


def test_a_first_part_may_hold_no_tensors(path):
    save(small_model(path, split_max_tensors=2, small_first_shard=True))
    assert list(open_checkpoint(min(path.parent.iterdir())).weights) == ["a", "b", "c"]


@pytest.mark.parametrize("absent", [0, 2])
def test_an_absent_part_is_named(parts, absent):
    parts[absent].unlink()
    with pytest.raises(TenonError, match=f"{parts[absent].name} is missing"):
        open_checkpoint(parts[1])


def test_metadata_needs_only_the_first_part(parts):
    parts[1].unlink()
    assert read_metadata(parts[0])["split.count"] == 3


def test_parts_that_do_not_belong_together_are_refused(parts, path):
    parts[2].write_bytes(parts[2].read_bytes().replace(string("c"), string("a")))
    with pytest.raises(TenonError, match="'a' is in an earlier part"):
        open_checkpoint(parts[0])
    parts[2].write_bytes(parts[2].read_bytes()[:8] + bytes(8) + parts[2].read_bytes()[16:])
    with pytest.raises(TenonError, match="2 tensors instead of 3"):
        open_checkpoint(parts[0])
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(TenonError, match="not part 3 of 3"):
        open_checkpoint(parts[0])
    with pytest.raises(TenonError, match="ends in -00001-of-00003"):
        open_checkpoint(parts[0].rename(path))


def string(text):
    return struct.pack("<Q", len(text)) + text.encode("latin-1")


def key(name, kind, layout, *values):
    return string(name) + struct.pack("<I" + layout, kind, *values)


def tensor(name="w", dimensions=(32, 2), kind=Type.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def file(keys=(), tensors=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return start + b"".join([*keys, *tensors]) + bytes(1024)


def test_a_token_of_broken_utf8_does_not_spoil_the_vocabulary(path):
    path.write_bytes(file([key("tokens", 9, "IQ", 8, 2) + string("\xff") + string("a")]))
    assert read_metadata(path) == {"tokens": ["\ufffd", "a"]}


BAD_FILES = [
    (b"", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
    (b"<html><body>Sign in</body></html>", "web page"),
    (bytes(100), "not a GGUF file"),
    (file(version=1), "version 1"),
    (file(version=4), "version 4"),
    (file(version=3 << 24), "big-endian"),
    (file(counts=(2**63, 0)), "claims 9,223,372,036,854,775,808 tensors"),
    (file(counts=(0, 2**63)), "claims 9,223,372,036,854,775,808 keys"),
    (file(counts=(100_000, 0)), "past the end"),
    (file([key("k", 8, "Q", 2**40)]), "past the end"),
    (file([key("k", 9, "IQQ", 8, 1, 2**64 - 1)]), "past the end"),
    (file([key("k", 9, "IQ", 4, 2**62)]), "items in 'k'"),
    (file([key("k", 9, "IQ", 8, 1_000_000)]), "items in 'k' runs past the end"),
    (file([key("k", 9, "IQ", 9, 1)]), "nested"),
    (file([key("k", 13, "")]), "unknown type 13"),
    (file([key("k", 0, "B", 1)] * 2), "two keys named 'k'"),
    (file([key("general.alignment", 4, "I", 0)]), "not a power of two"),
    (file([key("general.alignment", 4, "I", 48)]), "not a power of two"),
    (file([key("general.alignment", 6, "f", 32)]), "not a power of two"),
    (file([key("general.sampling.temp", 6, "f", np.nan)]), "not a number"),
    (file([key("tokenizer.ggml.eos_token_id", 8, "") + string("2")]), "not a number"),
    (file([key("split.no", 2, "H", 3), key("split.count", 2, "H", 3)]), "part number 3 of 3"),
    (file([key("split.count", 10, "Q", 2**63)]), "its name does not say so"),
    (file(tensors=[tensor(dimensions=(1,) * 5)]), "5 dimensions"),
    (file(tensors=[tensor(dimensions=(2**32, 2**32))]), "impossible shape"),
    (file(tensors=[tensor(dimensions=(0, 2**64 - 1))]), "impossible shape"),
    (file(tensors=[tensor(dimensions=(2**20, 2**20))]), "'w' runs past the end"),
    (file(tensors=[tensor(offset=2**64 - 32)]), "'w' runs past the end"),
    (file(tensors=[tensor(offset=4)]), "not aligned"),
    (file(tensors=[tensor(dimensions=(16, 2), kind=Type.Q4_0)]), "not a multiple of Q4_0's block"),
    (file(tensors=[tensor(kind=4)]), "unknown type 4"),
    (file(tensors=[tensor(), tensor(offset=256)]), "two tensors named 'w'"),
    (file(tensors=[tensor(), tensor("v", offset=32)]), "overlaps"),
]


@pytest.mark.parametrize(("data", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused(path, data, message):
    path.write_bytes(data)
    with pytest.raises(TenonError, match=message):
        open_checkpoint(path)


@pytest.mark.parametrize("claim", [key("k", 8, "Q", 2**29), key("k", 9, "IQ", 0, 2**27)], ids=["string", "array"])
def test_a_large_file_cannot_make_us_allocate_a_large_header(path, claim):
    with path.open("wb") as sparse:
        sparse.write(file([claim]))
        sparse.truncate(2**30)
    tracemalloc.start()
    try:
        with pytest.raises(TenonError, match="it claims"):
            read_metadata(path)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "valid.gguf"
    save(small_model(path))
    return path.read_bytes()


def test_a_download_cut_anywhere_is_refused(path, valid):
    path.write_bytes(valid)
    for size in reversed(range(1, len(valid) - 28)):  # the last tensor is followed by 28 bytes of padding
        os.truncate(path, size)
        with pytest.raises(TenonError, match="is truncated"):
            open_checkpoint(path)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_any_damage_is_refused_or_harmless(tmp_path_factory, valid, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    path.write_bytes(data.draw(mutated(valid, header_bytes=valid.index(MATRIX.tobytes()))))
    try:
        weights = open_checkpoint(path).weights
    except TenonError as error:
        assert str(path) in str(error)
    else:
        check_readable(weights, path.stat().st_size)
