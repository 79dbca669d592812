"""Calling a user's function: what it raises, and what it returns, is its own fault and is reported as such."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tenon.errors import TenonError


@contextlib.contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """The original exception stays attached as the cause, with its traceback."""
    try:
        yield
    except Exception as error:
        raise TenonError(f"{subject} raised {type(error).__name__}" + f": {error}" * bool(str(error))) from error


def returned_array(subject: str, result: object, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """A copy in float32."""
    if isinstance(result, np.ndarray) and result.shape == shape and result.dtype.kind in "fiu":
        return result.astype(np.float32)
    found = f"{result.dtype} {list(result.shape)}" if isinstance(result, np.ndarray) else type(result).__name__
    raise TenonError(f"{subject} must return None or a NumPy array of numbers with shape {list(shape)}, not {found}.")
