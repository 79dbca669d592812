"""The back ends, which give the ops their meaning: `reference` plainly, the others fast."""

from tenon.backends.budget import Budget
from tenon.backends.cuda.runtime import libraries
from tenon.core.backend import Backend
from tenon.core.ir.graph import Model
from tenon.errors import TenonError
from tenon.util.log import notice


def open_backend(
    device: str,
    model: Model,
    threads: int | None,
    kv_dtype: str | None = None,
    deterministic: bool = False,
    budget: Budget | None = None,
    fp8_activations: bool = False,
    returns_rows: bool = True,
) -> Backend:
    """Loads a model's weights on a device. Without `returns_rows`, a GPU does not download logits."""
    if device not in ("auto", "cpu", "cuda", "reference"):
        raise TenonError(f"There is no device {device!r}. Choose auto, cpu, cuda or reference.")
    if kv_dtype not in (None, "fp8", "q8_0"):
        raise TenonError(
            f"There is no kv_dtype {kv_dtype!r:.60}. Choose 'fp8' on a GPU or 'q8_0' on the CPU, or leave it out."
        )
    if runs_on_gpu(device):
        if kv_dtype == "q8_0":
            raise TenonError("Keys and values can be held in Q8_0 only on the CPU. On a GPU, use kv_dtype='fp8'.")
        from tenon.backends.cuda.backend import CudaBackend
        from tenon.backends.cuda.lowering.tuning import Tuning
        from tenon.backends.cuda.runtime.driver import Gpu

        tuning = Tuning(deterministic=True) if deterministic else None
        gpu = Gpu(budget.gpu if budget else 0)
        options = {"returns_rows": returns_rows, "fp8_activations": fp8_activations}
        return CudaBackend(model, gpu, threads, kv_dtype == "fp8", tuning, None, budget, **options)
    if kv_dtype and device == "reference":
        raise TenonError("The reference back end has no 8-bit keys and values. Leave kv_dtype out.")
    if kv_dtype == "fp8":
        raise TenonError("Keys and values can be held in FP8 only on a GPU. On the CPU, use kv_dtype='q8_0'.")
    if budget and budget.gpu_memory is not None:
        raise TenonError("gpu_memory is set, but the model does not run on a GPU. Leave it out, or use device='cuda'.")
    if device == "reference":
        from tenon.backends.reference import ReferenceBackend

        return ReferenceBackend(model)
    from tenon.backends.cpu.backend import CpuBackend

    return CpuBackend(model, threads, q8_cache=kv_dtype == "q8_0")


def runs_on_gpu(device: str) -> bool:
    """A GPU that is there but cannot be used is worth a word, as the CPU is many times slower."""
    if device != "auto" or not libraries.has_gpu():
        return device == "cuda"
    try:
        libraries.require_gpu()
    except TenonError as error:
        notice(f"Running on the CPU, though there is a GPU. {error}")
        return False
    return True
