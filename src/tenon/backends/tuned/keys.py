"""What can be chosen: for each kernel of a plan and each bucket of row counts, some parameters and perhaps a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

BUCKETS = DECODE, BATCH, PREFILL = "decode", "batch", "prefill"
BATCH_ROWS = 32
EVERY_STEP = "all"  # in place of a bucket, for what is settled when the weights are loaded

Parameters = Mapping[str, int]


def bucket_of(rows: int) -> str:
    return DECODE if rows <= 1 else BATCH if rows <= BATCH_ROWS else PREFILL


@dataclass(frozen=True)
class Parameter:
    """One parameter's declared values, and the buckets in which it can make a difference."""

    values: tuple[int, ...]
    buckets: tuple[str, ...] = BUCKETS
    partner: str = ""  # another parameter, with which it may pay to move though neither does alone


Space = Mapping[str, Parameter]


def allows(space: Space, bucket: str, parameters: Parameters) -> bool:
    return all(
        name in space and bucket in space[name].buckets and type(value) is int and value in space[name].values
        for name, value in parameters.items()
    )


@dataclass(frozen=True)
class KernelKey:
    """A kernel at one shape. Layers that are alike share it. No text of a model's files is in it."""

    family: str
    shape: str  # for people
    constants: str  # a digest of all that is baked into it by default
    source: str  # a digest of its files
    files: tuple[str, ...] = field(default=(), compare=False)  # those that may be edited
    space: Space = field(default_factory=dict, compare=False)
    defaults: Parameters = field(default_factory=dict, compare=False)
    searched: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)  # if fewer than declared

    @property
    def title(self) -> str:
        return f"{self.family} {self.shape}".strip()


@dataclass(frozen=True)
class Choice:
    parameters: Parameters = field(default_factory=dict)  # those that differ from the defaults
    files: Mapping[str, str] = field(default_factory=dict)  # edited sources, by name


ChoiceKey = tuple[KernelKey, str]  # a kernel, and the bucket in which a choice holds for it
Selection = dict[ChoiceKey, Choice]  # what is not in it has its defaults


def placement_of(selection: Selection) -> Parameters:
    return next((choice.parameters for (_, bucket), choice in selection.items() if bucket == EVERY_STEP), {})


def summary(selection: Selection) -> dict[str, str]:
    """A back end's line for `describe`."""
    edited = sum(bool(choice.files) for choice in selection.values())
    text = f"{len(selection)} from wisdom" + (f", {edited} of them with edited source" if edited else "")
    return {"tuned choices": text} if selection else {}
