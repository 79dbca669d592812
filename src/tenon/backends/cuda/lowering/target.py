"""What lowering needs to know besides the bucket, for each of a model's passes."""

from dataclasses import dataclass

from tenon.backends.cuda.fusion.program import Program
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.batch import BatchSpec
from tenon.backends.cuda.runtime.device import Card, Type


@dataclass(frozen=True)
class Target:
    program: Program
    card: Card
    tuning: Tuning
    batch_spec: BatchSpec
    half: Type
