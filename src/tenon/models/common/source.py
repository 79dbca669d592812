"""What a family reads a checkpoint through. Files are untrusted, so every setting and tensor is checked here."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from tenon.errors import TenonError
from tenon.formats.quant.quantize import quantized
from tenon.formats.quant.widening import widened
from tenon.formats.weight import Weight
from tenon.util.checks import require

Weights = dict[str, Weight]

# Embeddings and LM heads suffer most from rounding, so `quant` leaves them 6 bits or more. Q8_0 is as large as FP8,
# with 7 bits of precision instead of 4.
TABLE_FORMATS = {
    "q4_0": "q8_0", "q4_1": "q8_0", "q5_0": "q8_0", "q5_1": "q8_0", "q4_k": "q6_k", "q5_k": "q6_k", "fp8": "q8_0",
}  # fmt: skip

_keys_read: ContextVar[set[str]] = ContextVar("keys_read")


@contextmanager
def recording(keys: set[str]) -> Iterator[None]:
    """Adds to `keys` each key that any `Config` is asked for meanwhile. Families derive many configs from one."""
    token = _keys_read.set(keys)
    try:
        yield
    finally:
        _keys_read.reset(token)
        _keys_read.get(set()).update(keys)  # an enclosing recording sees them too


def put(weights: Weights, name: str, weight: Weight) -> None:
    """Files a tensor under a new name, which no other may have."""
    if name in weights:
        raise TenonError(
            f"The checkpoint holds one tensor under two names, {weights[name].name:.200} and {weight.name:.200}. "
            "Convert or download it again."
        )
    weights[name] = weight


class Config:
    """Settings under the names of transformers. A null counts as absent; with no default, absence is an error."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = {key: value for key, value in settings.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        _keys_read.get(set()).add(key)
        return key in self.settings

    def count(self, key: str, default: int | None = None, low: int = 1, high: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        require(f"The model's setting {key}", value, low, high, whole=True)
        return int(value)

    def counts(self, key: str, default: list[int] | None = None, low: int = 1) -> list[int]:
        return [Config({key: value}).count(key, low=low) for value in self._list(key, default)]

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        value = self._get(key, default)
        require(f"The model's setting {key}", value, low, 1e30)
        return float(value)

    def numbers(self, key: str, default: list[float] | None = None, low: float = 1e-30) -> list[float]:
        return [Config({key: value}).number(key, low=low) for value in self._list(key, default)]

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def choice(self, key: str, supported: Collection[Any], default: Any) -> Any:
        value = self._get(key, default)
        if value not in list(supported):
            raise TenonError(
                f"The model's setting {key} is {value!r:.80}, which Tenon does not support. "
                f"It runs models with {' or '.join(map(repr, supported))}."
            )
        return value

    def choice_at(self, key: str, layer: int, supported: Collection[Any]) -> Any:
        """One layer's entry in a setting that has a list of them."""
        values = self._get(key, None)
        if not isinstance(values, list) or layer >= len(values):
            raise TenonError(f"The model's setting {key} must be a list with an entry for each layer. Check it.")
        return Config({key: values[layer]}).choice(key, supported, None)

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            raise TenonError(f"The model's setting {key} must be an object. Download its configuration again.")
        return Config(value)

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(defaults | self.settings)

    def with_changes(self, **changes: Any) -> "Config":
        return Config(self.settings | changes)

    def _list(self, key: str, default: list[Any] | None) -> list[Any]:
        values = self._get(key, default)
        if not isinstance(values, list):
            raise TenonError(f"The model's setting {key} must be a list. Download its configuration again.")
        return values

    def _get(self, key: str, default: Any) -> Any:
        value = self.settings[key] if key in self else default
        if value is None:
            raise TenonError(f"The model's configuration lacks {key}. Download it again, or add the setting.")
        return value


class Tensors:
    """Hands out tensors by name, and keeps count, so that none is missing, misshapen or left over unnoticed."""

    def __init__(self, weights: Mapping[str, Weight], quant: str | None) -> None:
        self._all = weights
        self._left = dict(weights)
        self.quant = quant
        self.taken: list[Weight] = []
        self.matrices: dict[str, Weight] = {}  # those of `taken` that are no vectors, by name

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def vector(self, name: str, size: int) -> Weight:
        return self._keep(self._find(name, (size,), None))

    def matrix(self, name: str, *shape: int) -> Weight:
        """A matrix, [out, in], or a stack of them, [experts, out, in]."""
        return self._keep_matrix(name, shape, self.quant)

    def exact(self, name: str, *shape: int) -> Weight:
        """A tensor that `quant` leaves alone: a router, the taps of a convolution, the biases of experts."""
        return self._keep_matrix(name, shape, None)

    def table(self, name: str, rows: int, columns: int) -> Weight:
        """An embedding or an LM head, which `quant` rounds less than other matrices."""
        quant = TABLE_FORMATS.get(self.quant, self.quant) if self.quant else None
        return self._keep_matrix(name, (rows, columns), quant)

    def copy_of(self, theirs: Weight) -> Weight:
        """Another checkpoint's matrix: a copy in the format `quant`, if that has at most two thirds of its bytes."""
        copy = self._rounded(theirs, self.quant)
        return self._keep(copy) if 3 * copy.nbytes <= 2 * theirs.nbytes else theirs

    def ignore(self, suffix: str) -> None:
        self._left = {name: weight for name, weight in self._left.items() if not name.endswith(suffix)}

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._left)

    def ignore_all(self, prefix: str) -> None:
        self._left = {name: weight for name, weight in self._left.items() if not name.startswith(prefix)}

    def ignore_copy(self, name: str, of: str) -> None:
        """Drops a tensor that equals another. Some tied checkpoints store the LM head too."""
        if name in self._left and _are_equal(self._all[name], self._all[of]):
            del self._left[name]

    def finish(self) -> None:
        """Refuses the checkpoint if a tensor was neither taken nor ignored."""
        # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
        if names := [weight.name for name, weight in self._left.items() if not _is_zero_bias(name, weight)]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise TenonError(
                f"The checkpoint has tensors that its architecture does not use: {repr(names[:3])[1:-1]:.300}{more}. "
                "Check that the configuration and the weights belong together."
            )

    def _find(self, name: str, shape: tuple[int, ...], quant: str | None) -> Weight:
        if name not in self._left:
            raise TenonError(f"The checkpoint lacks the tensor {name}. Check that it is complete and fits its config.")
        weight = widened(self._left.pop(name))
        if weight.shape != shape:
            raise TenonError(
                f"The tensor {weight.name} has shape {list(weight.shape)}, but the configuration implies "
                f"{list(shape)}. Check that the configuration and the weights belong together."
            )
        return self._rounded(weight, quant)

    def _rounded(self, weight: Weight, quant: str | None) -> Weight:
        if quant is None:
            return weight
        rounded = quantized(weight, quant)
        return replace(rounded, column_order=weight.column_order) if weight.column_order else rounded

    def _keep_matrix(self, name: str, shape: tuple[int, ...], quant: str | None) -> Weight:
        self.matrices[name] = self._keep(self._find(name, shape, quant))
        return self.matrices[name]

    def _keep(self, weight: Weight) -> Weight:
        self.taken.append(weight)
        return weight


def _is_zero_bias(name: str, weight: Weight) -> bool:
    return name.endswith(".bias") and not weight.read(0, weight.rows).any()


def _are_equal(a: Weight, b: Weight) -> bool:
    if (a.shape, a.format) != (b.shape, b.format):
        return False
    spans = [(start, min(start + 1024, a.rows)) for start in range(0, a.rows, 1024)]
    return all(np.array_equal(a.read(*span), b.read(*span)) for span in spans)
