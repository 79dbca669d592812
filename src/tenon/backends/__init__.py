"""The back ends, which give the ops their meaning: `reference` plainly, the others fast."""

from tenon.core.graph import Model
from tenon.core.step import Backend
from tenon.errors import TenonError


def open_backend(device: str, model: Model, threads: int | None) -> Backend:
    if device == "reference":
        from tenon.backends.reference import ReferenceBackend

        return ReferenceBackend(model)
    if device in ("auto", "cpu"):
        from tenon.backends.cpu.backend import CpuBackend

        return CpuBackend(model, threads)
    raise TenonError(f"There is no device {device!r}. Choose auto, cpu or reference.")
