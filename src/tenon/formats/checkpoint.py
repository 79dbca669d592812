"""A model's files, opened: its configuration and its weights, none of them read yet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenon.formats.weight import Weight


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the folder, or the first GGUF file
    is_gguf: bool
    config: dict[str, Any]  # config.json, or the GGUF's metadata under its own keys (arrays as lists)
    generation: dict[str, Any]  # generation_config.json, or the GGUF's sampling defaults and end tokens in its spelling
    weights: dict[str, Weight]  # under the file's own names


def open_checkpoint(path: Path) -> Checkpoint:
    raise NotImplementedError
