"""A call for one prompt or conversation, or for a list of them: each item's own options, and each item's own error."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from tenon.errors import TenonError
from tenon.frontend.handle import RequestHandle
from tenon.frontend.outputs import Completion
from tenon.util.checks import require_flag
from tenon.util.log import terminal_progress
from tenon.util.sequences import is_list

Outcome = Completion | TenonError
Prepare = Callable[[Any, Mapping[str, Any]], RequestHandle]  # from an item and its options


class BatchCall:
    """The requests of one call. Making it checks and tokenises every item, so a bad one is found before any is run."""

    def __init__(self, prepare: Prepare, given: Any, is_many: bool, options: Mapping[str, Any]) -> None:
        shared = {name: value for name, value in options.items() if value is not None}
        self._is_many = is_many
        self._shows_progress = shared.pop("progress", True)
        require_flag("progress", self._shows_progress)
        self._errors = shared.pop("errors", "raise")
        if self._errors not in ("raise", "return"):
            raise TenonError(f"errors is {self._errors!r:.40}. Choose 'raise' or 'return'.")
        items = given if is_many else [given]
        if not is_many:
            shared["seed"] = [shared.get("seed")]  # so that a list of seeds is refused
        self.handles: dict[int, RequestHandle] = {}
        self.outcomes: dict[int, Outcome] = {}
        for index, own in enumerate(_options_by_item(shared, len(items))):
            with self.item(index):
                self.handles[index] = prepare(items[index], own)

    def run(self) -> Outcome | list[Outcome]:
        """Runs the requests together to their ends. If one raises, or Ctrl-C comes, the rest are cancelled."""
        with self.running() as advance:
            for handle in self.handles.values():
                handle.submit(call=id(self))
            for index, handle in self.handles.items():
                with self.item(index):
                    self.outcomes[index] = handle.wait()
                advance(1)
        return self.result()

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[[float], None]]:
        """Yields the function that advances the progress bar. Whatever has not ended afterwards is cancelled."""
        total = len(self.handles) if self._shows_progress else 0
        try:
            with terminal_progress("Generating", total) as advance:
                yield advance
        finally:
            for handle in self.handles.values():
                handle.cancel()

    @contextlib.contextmanager
    def item(self, index: int) -> Iterator[None]:
        """Blames an item for the refusal that comes from within, and keeps it as that item's outcome if so asked."""
        try:
            yield
        except TenonError as error:
            error.item = index if self._is_many else None
            if self._errors == "raise":
                raise
            self.outcomes[index] = error.with_traceback(None)

    def result(self) -> Outcome | list[Outcome]:
        outcomes = [outcome for _, outcome in sorted(self.outcomes.items())]
        return outcomes if self._is_many else outcomes[0]


def _options_by_item(options: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Each item's options: the call's, then its seed if there is a list of them, then its own. Many may be one dict."""
    own = options.pop("item_options", [{}] * count)
    if not is_list(own) or not all(isinstance(one, Mapping) for one in own):
        raise TenonError(f"item_options must be a list with a dict of options for each item, not {own!r:.60}.")
    if len(own) != count:
        raise TenonError(f"There are {count} items but {len(own)} item_options. Give one dict for each.")
    seed = options.get("seed")
    seeds = cast(Sequence[object], seed) if is_list(seed) else [seed] * count
    if len(seeds) != count:
        raise TenonError(f"There are {count} prompts but {len(seeds)} seeds. Give one seed, or one for each.")
    if not is_list(seed) and not any(own):
        return [options] * count
    return [
        options | {"seed": seed} | {name: value for name, value in one.items() if value is not None}
        for seed, one in zip(seeds, own, strict=True)
    ]
