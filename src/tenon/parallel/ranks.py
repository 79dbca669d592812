"""Rank 0 is an engine like any other, whose back end also tells the other ranks of each step. Those only follow."""

import contextlib
import importlib.util
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tenon import machine
from tenon.backends import open_backend
from tenon.core.graph import Model
from tenon.core.layout import Tail
from tenon.core.step import Backend, Chunk, Result, Rows
from tenon.errors import TenonError
from tenon.parallel import processes
from tenon.parallel.messages import Order, chunks_of, words_of
from tenon.parallel.plans import require_divisible
from tenon.parallel.sharding import shard
from tenon.report import notice

if TYPE_CHECKING:
    from tenon.parallel.group import Group

LOST = "A rank has ended or does not answer, so the model cannot go on. Start it again."
_groups_so_far = itertools.count()


def open_split(model: Model, arguments: Mapping[str, Any]) -> Backend:
    """`arguments` are the LLM's. On any rank but 0 this does not return: it follows rank 0, and then exits."""
    ranks, device = arguments["tp"], arguments["device"]
    if device == "cuda" or arguments["kv_dtype"]:
        raise TenonError("A model can be split only between CPU processes. Leave tp out, or choose device='cpu'.")
    if device == "auto" and os.path.exists("/dev/nvidiactl"):
        notice("Running on the CPU, though there is a GPU: a model can be split only between CPU processes.")
    require_divisible(model, ranks)
    if not importlib.util.find_spec("torch"):
        raise TenonError("The ranks talk through torch.distributed. Install it: pip install 'tenon-llm[parallel]'")
    from tenon.parallel.group import Broken

    with contextlib.ExitStack() as resources:
        try:
            group, neighbours = _join(ranks, arguments, resources)
            resources.callback(group.close)
            threads = arguments["threads"] or max(machine.cores() // neighbours, 1)
            own = shard(model, group.rank, ranks, group.add_up)
            backend = _open_together(group, lambda: open_backend("cpu" if device == "auto" else device, own, threads))
            resources.callback(backend.close)
            spare = int(group.gather(np.array([backend.spare_bytes() // neighbours])).min())
            if group.rank:
                _follow(group, backend)
        except Broken:
            raise TenonError(LOST) from None
        return Leader(group, backend, spare, resources.pop_all())


def _join(ranks: int, arguments: Mapping[str, Any], resources: contextlib.ExitStack) -> tuple["Group", int]:
    """The group, and how many of its ranks are on this machine."""
    from tenon.parallel import group

    if folder := os.environ.get(processes.FOLDER):
        processes.announce(folder, rank := int(os.environ[processes.RANK]))
        return group.in_folder(folder, rank, ranks), ranks
    if "TORCHELASTIC_RUN_ID" in os.environ and (started := int(os.environ["WORLD_SIZE"])) > 1:
        if started != ranks:
            raise TenonError(f"torchrun started {started} processes, but tp is {ranks}. Make them the same.")
        return group.from_torchrun(next(_groups_so_far)), int(os.environ["LOCAL_WORLD_SIZE"])
    children = resources.enter_context(contextlib.closing(processes.Children(ranks, arguments)))
    children.await_arrival()
    return group.in_folder(children.folder, 0, ranks), ranks


def _open_together(group: "Group", open_own: Callable[[], Backend]) -> Backend:
    """If any rank cannot load its share, they all fail, and rank 0 can say why."""
    backend, refusal = None, ""
    try:
        backend = open_own()
    except TenonError as error:
        refusal = str(error)
    failed = np.flatnonzero(group.gather(np.array([backend is None])))
    if backend and not len(failed):
        return backend
    if backend:
        backend.close()
    first = int(failed[0])
    said = group.tell(np.array(list(map(ord, refusal)), np.int32) if group.rank == first else None, first)
    if group.rank:
        sys.exit(1)
    raise TenonError(f"Rank {first} cannot load its share. {''.join(map(chr, said))}")


def _follow(group: "Group", backend: Backend) -> NoReturn:
    while not group.fault:
        order, *numbers = group.tell(None).tolist()
        if order == Order.CLOSE:
            sys.exit(0)
        if order == Order.ALLOCATE:
            backend.allocate(*numbers)
        else:
            backend.launch(chunks_of(numbers[1:]), numbers[0])()
    raise TenonError(LOST)


class Leader(Backend):
    def __init__(self, group: "Group", own: Backend, spare: int, resources: contextlib.ExitStack) -> None:
        self._group, self._own, self._spare, self._resources = group, own, spare, resources
        self.step_tokens, self.step_outputs, self.usual_tokens = own.step_tokens, own.step_outputs, own.usual_tokens
        self.layout, self.page_bytes = own.layout, own.page_bytes
        self._is_lost = False

    def spare_bytes(self) -> int:
        return self._spare

    def allocate(self, pages: int, context: int) -> None:
        with self._together():
            self._group.tell(words_of(Order.ALLOCATE, pages, context))
            self._own.allocate(pages, context)

    def launch(self, chunks: list[Chunk], which: int = 0) -> Callable[[], list[Result]]:
        with self._together():
            self._group.tell(words_of(Order.STEP, which, chunks=chunks))
            results = self._own.launch(chunks, which)()
            if self._group.fault:
                raise self._group.fault
        return lambda: results

    def peek(self, tail: Tail, slot: Sequence[int], position: int) -> Rows:
        return self._own.peek(tail, slot, position)

    def describe(self) -> dict[str, str]:
        return self._own.describe() | {"ranks": f"{self._group.size}, over Gloo. The other figures are rank 0's."}

    def read_ceiling(self) -> float:
        raise TenonError("The ranks may share their memory's bandwidth or not, so there is no one ceiling.")

    def close(self) -> None:
        with contextlib.suppress(TenonError), self._together():
            self._group.tell(words_of(Order.CLOSE))
        self._resources.close()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """There is no way back from a step that only some ranks finished. So Ctrl-C waits, and a fault is final."""
        from tenon.parallel.group import Broken

        if self._is_lost:
            raise TenonError(LOST)
        with _interrupts_held():
            try:
                yield
            except BaseException as error:
                self._is_lost = True
                self._resources.close()
                raise TenonError(LOST) if isinstance(error, Broken) else error from None


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            signal.raise_signal(signal.SIGINT)
