"""The back ends, which give the ops their meaning: `reference` plainly, the others fast."""

from tenon.core.graph import Model
from tenon.core.step import Backend
from tenon.errors import TenonError


def open_backend(device: str, model: Model, threads: int | None, kv_dtype: str | None = None) -> Backend:
    if device not in ("auto", "cpu", "cuda", "reference"):
        raise TenonError(f"There is no device {device!r}. Choose auto, cpu, cuda or reference.")
    if kv_dtype not in (None, "fp8"):
        raise TenonError(f"There is no kv_dtype {kv_dtype!r:.60}. Choose 'fp8', or leave it out for 16 bits.")
    if device == "cuda":
        from tenon.backends.cuda.backend import CudaBackend
        from tenon.backends.cuda.driver import Gpu

        return CudaBackend(model, Gpu(), threads, fp8_cache=kv_dtype == "fp8")
    if kv_dtype:
        raise TenonError("Keys and values can be held in FP8 only on a GPU. Leave kv_dtype out, or use device='cuda'.")
    if device == "reference":
        from tenon.backends.reference import ReferenceBackend

        return ReferenceBackend(model)
    from tenon.backends.cpu.backend import CpuBackend

    return CpuBackend(model, threads)
