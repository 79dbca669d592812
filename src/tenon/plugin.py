"""The public parts that a plugin is made of: a file of the user's own that defines a FAMILY, a DIALECT, or both."""

from tenon.chat.dialects.custom import Dialect
from tenon.core.layout import Paged
from tenon.core.ops import attend, rope, store
from tenon.models.family import Family, renamed
from tenon.models.layers import attention, decoder, embedding_and_head, gated_mlp, linear, rms_norm, swiglu
from tenon.models.rotary import rotation
from tenon.models.source import Config, Tensors

__all__ = [
    "Config", "Dialect", "Family", "Paged", "Tensors", "attend", "attention", "decoder", "embedding_and_head",
    "gated_mlp", "linear", "renamed", "rms_norm", "rope", "rotation", "store", "swiglu",
]  # fmt: skip
