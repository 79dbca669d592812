"""What lowering needs to know besides the bucket, for each of a model's passes."""

from dataclasses import dataclass

from tenon.backends.cuda.batch import Geometry
from tenon.backends.cuda.device import Card, Type
from tenon.backends.cuda.stages import Program
from tenon.backends.cuda.tiling import Tuning


@dataclass(frozen=True)
class Target:
    program: Program
    card: Card
    tuning: Tuning
    geometry: Geometry
    half: Type
