"""How GPTQ, AWQ, compressed-tensors and MLX each pack a module's integer codes. Each function gives its weight."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.formats.quant.affine import Affine, Bytes, ReadRows, repacked, unpacked
from tenon.formats.quant.module_tensors import FLOATS, ModuleTensors
from tenon.formats.weight import Weight
from tenon.util.maths import ceil_div

BITS = range(2, 9)
AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where a word of eight outputs has each

# GPTQ and AWQ store [in, out], so any row of ours needs all of a tensor. Each thread keeps its last module's.
_last_module = threading.local()
# Equal orders are one object, so that q, k and v share one gather of their input, and stay one matmul.
_orders = weakref.WeakValueDictionary[bytes, Weight]()


def gptq(module: ModuleTensors, settings: Mapping[str, Any]) -> Weight:
    """`qweight` is packed along its inputs and `qzeros` along its outputs. The bits may differ by module."""
    words = module.matrix("qweight", ["i32"])
    rows = words.columns
    scales = module.matrix("scales", FLOATS)
    zeros = module.matrix("qzeros", ["i32"])
    bits = zeros.columns * 32 // rows
    if bits not in BITS or words.rows * 32 % bits or scales.shape != (zeros.rows, rows):
        raise module.damaged("has a qweight, qzeros and scales that do not fit each other")
    columns = words.rows * 32 // bits
    group = _group_size(module, columns, scales.rows, settings.get("group_size"))
    is_first_version = settings.get("checkpoint_format", settings.get("format")) != "gptq_v2"
    is_symmetric = settings.get("sym") is True and not settings.get("dynamic")

    def load() -> tuple[NDArray[Any], ...]:
        stored = _whole(zeros)
        points = (_plus_one(stored, bits) if is_first_version else unpacked(stored, bits))[:, :rows]
        if is_symmetric and (points != 1 << bits - 1).any():
            raise module.damaged("has zero points off centre, though its configuration says that sym is true")
        return _whole(words).view(np.uint32), scales.values().T, points.T

    stored_words, stored_scales, stored_zeros = _kept(load)

    def codes(start: int, stop: int) -> Bytes:
        return unpacked(np.ascontiguousarray(stored_words()[:, start:stop].T).view(np.uint8), bits)

    affine = Affine(
        f"{module.name}.weight", (rows, columns), bits, group, scales.format, codes, _rows(stored_scales),
        None if is_symmetric else _rows(stored_zeros),
    )  # fmt: skip
    return _in_group_order(module, affine, "g_idx")


def _plus_one(stored: Bytes, bits: int) -> Bytes:
    """GPTQ's first version stores each zero point less 1. A 0 borrows from the next field, if fields fill the words."""
    if 32 % bits:
        return (unpacked(stored, bits) + 1 & (1 << bits) - 1).astype(np.uint8)
    ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return unpacked((stored.view(np.uint32) + ones).view(np.uint8), bits)


def awq(module: ModuleTensors, settings: Mapping[str, Any]) -> Weight:
    """`qweight` and `qzeros` are both packed along their outputs, eight to a word, and shuffled within it."""
    words = module.matrix("qweight", ["i32"])
    columns, rows = words.rows, 8 * words.columns
    zeros = module.matrix("qzeros", ["i32"])
    scales = module.take("scales", FLOATS, (zeros.rows, rows))
    if zeros.columns != words.columns:
        raise module.damaged("has a qweight and qzeros that do not fit each other")
    group = _group_size(module, columns, scales.rows, settings.get("group_size", settings.get("q_group_size")))

    def by_output(stored: Bytes, start: int, stop: int) -> Bytes:
        outputs = np.arange(start, stop)
        nibbles = outputs // 8 * 8 + AWQ_NIBBLES[outputs % 8] - start // 8 * 8
        pairs = np.ascontiguousarray(stored[:, start // 8 * 4 : ceil_div(stop, 8) * 4].copy().T)
        codes: Bytes = pairs[nibbles // 2] >> (nibbles % 2 * 4).astype(np.uint8)[:, None] & 15
        return codes

    stored_words, stored_scales, stored_zeros = _kept(
        lambda: (_whole(words), scales.values().T, by_output(_whole(zeros), 0, rows))
    )

    def codes(start: int, stop: int) -> Bytes:
        return by_output(stored_words(), start, stop)

    rest = codes, _rows(stored_scales), _rows(stored_zeros)
    return repacked(Affine(f"{module.name}.weight", (rows, columns), 4, group, scales.format, *rest))


def packed(module: ModuleTensors) -> Weight:
    """compressed-tensors' `pack-quantized`: the codes are packed along the inputs, and zero points the other way."""
    words = module.matrix("weight_packed", ["i32"])
    shape = module.take("weight_shape", ["i64", "i32"], (2,))
    rows, columns = _whole(shape).view(f"int{shape.format[1:]}")[0].tolist()
    bits = words.columns * 32 // max(columns, 1)
    if rows != words.rows or bits not in BITS or ceil_div(columns * bits, 32) != words.columns:
        raise module.damaged(f"has a weight_packed that does not fit its weight_shape, {[rows, columns]}")
    scales = module.matrix("weight_scale", FLOATS)
    if scales.rows != rows:
        raise module.damaged("has a weight_scale that does not fit its rows")
    zeros = None
    if "weight_zero_point" in module:
        points = module.take("weight_zero_point", ["i32"], (ceil_div(rows * bits, 32), scales.columns))

        def zeros(start: int, stop: int) -> Bytes:
            first = start // 32  # each 32 rows are whole words
            own = points.read(first * bits, ceil_div(stop, 32) * bits).view(np.uint32)
            return unpacked(np.ascontiguousarray(own.T).view(np.uint8), bits).T[start - 32 * first : stop - 32 * first]

    def codes(start: int, stop: int) -> Bytes:
        return unpacked(words.read(start, stop), bits)[:, :columns]

    group = _group_size(module, columns, scales.columns)
    affine = Affine(f"{module.name}.weight", (rows, columns), bits, group, scales.format, codes, scales.values, zeros)
    return _in_group_order(module, affine, "weight_g_idx")


def int8(module: ModuleTensors) -> Weight:
    """compressed-tensors' `int-quantized`: a signed byte for each value, and a scale for a tensor, row or group."""
    signed = module.matrix("weight", ["i8"])
    scales = module.take("weight_scale", FLOATS)
    is_single = scales.rows * scales.columns == 1
    if not is_single and scales.shape[:-1] != (signed.rows,):
        raise module.damaged("has a weight_scale that does not fit its rows")

    def by_row(read: ReadRows) -> ReadRows:
        return (lambda start, stop: read(0, 1).repeat(stop - start, axis=0)) if is_single else read

    def unsigned(weight: Weight) -> ReadRows:
        return lambda start, stop: weight.read(start, stop) ^ 0x80

    zeros = None
    if "weight_zero_point" in module and _whole(points := module.take("weight_zero_point", ["i8"], scales.shape)).any():
        zeros = by_row(unsigned(points))
    group = _group_size(module, signed.columns, scales.columns)
    affine = Affine(signed.name, signed.shape, 8, group, scales.format, unsigned(signed), by_row(scales.values), zeros)
    return _in_group_order(module, affine, "weight_g_idx")


def mlx_affine(module: ModuleTensors, group: object) -> Weight:
    """MLX packs its codes along the inputs, and has a scale and a bias for each group. The bits differ by module."""
    words = module.matrix("weight", ["u32"], may_be_stack=True)
    scales = module.take("scales", FLOATS)
    biases = module.take("biases", [scales.format], scales.shape)
    if type(group) is not int or group < 1 or scales.shape[:-1] != words.shape[:-1]:
        raise module.damaged(f"has scales that do not fit its weight and its group_size, {group!r:.20}")
    columns = scales.columns * group
    bits, rest = divmod(words.columns * 32, columns)
    if rest or bits not in BITS:
        raise module.damaged(f"has a weight that does not fit its scales and its group_size, {group}")

    def codes(start: int, stop: int) -> Bytes:
        return unpacked(words.read(start, stop), bits)

    shape = (*words.shape[:-1], columns)
    return repacked(Affine(words.name, shape, bits, group, scales.format, codes, scales.values, biases=biases.values))


def _group_size(module: ModuleTensors, columns: int, groups: int, stated: object = None) -> int:
    """The columns that share a scale. Only a stated size can leave the last group short."""
    if type(stated) is int and 0 < stated <= columns and ceil_div(columns, stated) == groups:
        return stated
    if columns % groups:
        raise module.damaged(f"has {groups} scales in a row, which do not divide its {columns} columns")
    return columns // groups


def _in_group_order(module: ModuleTensors, affine: Affine, part: str) -> Weight:
    """The weight. Act-order scatters a group's columns, and `part` names each one's group: then they are sorted."""
    if part not in module:
        return repacked(affine)
    columns = affine.shape[-1]
    groups = _whole(module.take(part, ["i32"], (columns,))).view(np.int32)[0]
    in_order = np.arange(columns) // affine.group
    if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors writes -1 for "not reordered"
        return repacked(affine)
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], in_order) or module.name.endswith("embed_tokens"):
        raise module.damaged(f"has a {part} that does not deal its columns into groups of {affine.group}")

    def codes(start: int, stop: int) -> Bytes:
        return affine.codes(start, stop).take(order, axis=1)

    column_order = _orders.setdefault(order.tobytes(), Weight.of(f"{module.name}.{part}", order.astype(np.float32)))
    return dataclasses.replace(repacked(dataclasses.replace(affine, codes=codes)), column_order=column_order)


def _whole(weight: Weight) -> Bytes:
    return weight.read(0, weight.rows)


def _kept(load: Callable[[], tuple[NDArray[Any], ...]]) -> list[Callable[[], NDArray[Any]]]:
    """A function for each of the three arrays that `load` gives. It runs again once its thread has read another."""
    identity = object()  # not `load` itself, which would keep its file open

    def array(index: int) -> NDArray[Any]:
        if getattr(_last_module, "identity", None) is not identity:
            _last_module.arrays = load()
            _last_module.identity = identity
        kept: NDArray[Any] = _last_module.arrays[index]
        return kept

    return [functools.partial(array, index) for index in range(3)]


def _rows(array: Callable[[], NDArray[Any]]) -> ReadRows:
    return lambda start, stop: array()[start:stop]
