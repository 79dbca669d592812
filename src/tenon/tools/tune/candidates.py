"""Which choices are worth a try for a kernel: its neighbours in the declared space, and what has won elsewhere."""

import itertools
from collections.abc import Iterable

from tenon.backends.tuned.keys import Choice, ChoiceKey, KernelKey, Parameters


def values_of(kernel_key: KernelKey, choice: Choice) -> Parameters:
    return {**kernel_key.defaults, **choice.parameters}


def changed(key: ChoiceKey, choice: Choice, changes: Parameters) -> Choice:
    """A choice with those of the changes that this kernel can take in this bucket."""
    kernel_key, bucket = key
    taken = {
        x: value for x, value in changes.items() if x in kernel_key.space and bucket in kernel_key.space[x].buckets
    }
    values = {**choice.parameters, **taken}
    return Choice({name: values[name] for name in sorted(values) if values[name] != kernel_key.defaults[name]})


def neighbours(key: ChoiceKey, choice: Choice) -> list[Choice]:
    """The choices that differ in one parameter, or in one and its partner. Nearer values come first."""
    kernel_key, bucket = key
    best = values_of(kernel_key, choice)

    def moves(name: str) -> list[Parameters]:
        values = kernel_key.searched.get(name, kernel_key.space[name].values)
        return [{name: x} for x in sorted(values, key=lambda x: abs(x - best[name])) if x != best[name]]

    free = {name: parameter for name, parameter in kernel_key.space.items() if bucket in parameter.buckets}
    changes = [move for name in free for move in moves(name)]
    for name, parameter in free.items():
        if parameter.partner in free:
            changes += [{**x, **y} for x, y in itertools.product(moves(name), moves(parameter.partner))]
    return [changed(key, choice, x) for x in changes]


def combined(key: ChoiceKey, start: Choice, best_first: Iterable[Choice]) -> Choice:
    """All that some neighbours of `start` have changed. Where they disagree, the first prevails."""
    before, changes = values_of(key[0], start), dict[str, int]()
    for choice in best_first:
        changes = {name: x for name, x in values_of(key[0], choice).items() if x != before[name]} | changes
    return changed(key, start, changes)
