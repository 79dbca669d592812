"""When to draft and how much, on a simulated clock, against the best that any fixed draft length does."""

import functools
import random

import pytest
from scripted_drafts import Eager
from simulated_clock import VOCAB, Guesser, Machine, Simulation, Suffixes

from tenon.core.speculative.queued import QueuingSpeculator


def gpu(plain, verifying, row, **host):
    """Drafts need another graph, whose rows are padded."""
    return Machine(lambda rows, drafted: plain + verifying * drafted + row * (1 << (rows - 1).bit_length()), **host)


# Fitted roughly to steps on an H200 and on two cores of a Zen 3. The host's times are estimates.
MACHINES = {
    "360M": gpu(0.42, 0.15, 0.01),
    "host-bound": gpu(0.2, 0.1, 0.005, between=0.15, launch=0.2),
    "8B": gpu(2.8, 0.4, 0.02),
    "MoE": gpu(0.83, 0.4, 0.12),
    "CPU": Machine(lambda rows, drafted: max(12 + 0.8 * rows, 2 + 3.1 * rows), overlaps=False),
}
DRAFTERS = {"360M": (0.1, 0), "8B": (0.02, 0.6), "MoE": (0.2, 0.1), "CPU": (4, 0)}  # a token's and a draft's times
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def random_text(tokens, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=8 + tokens), 8


def edited_text(tokens, seed=0):
    """A reply that copies its prompt, but for one token in 50."""
    rng = random.Random(seed)
    prompt = rng.choices(range(VOCAB), k=tokens)
    return prompt + [token if rng.random() > 0.02 else rng.randrange(VOCAB) for token in prompt], tokens


def suffixes(backend):
    return Suffixes(backend, 15)


def guesser(machine, right):
    return lambda backend: Guesser(backend, 7, right, *DRAFTERS[machine])


def fixed(machine, drafter, length):
    """A simulation in which every draft has that length."""
    simulation = Simulation(MACHINES[machine], drafter)
    speculator = simulation.speculator
    speculator.policy, speculator.drafter.max_drafts = Eager(MACHINES[machine].overlaps), length
    speculator.policy.is_due = lambda rows: length > 0
    if isinstance(speculator, QueuingSpeculator):
        speculator.lengths.length = lambda most: most
    return simulation


def share_of_the_best(machine, drafter, replies, lengths):
    best = min(fixed(machine, drafter, length).milliseconds(replies) for length in lengths)
    return best / Simulation(MACHINES[machine], drafter).milliseconds(replies)


@pytest.mark.parametrize("requests", [1, slow(4)])
@pytest.mark.parametrize("machine", MACHINES)
def test_suffix_decoding_of_an_edit_comes_close_to_the_best_fixed_length(machine, requests):
    replies = [edited_text(1500, seed) for seed in range(requests)]
    assert share_of_the_best(machine, suffixes, replies, [3, 7, 15]) > 0.9


@pytest.mark.parametrize("requests", [1, slow(4)])
@pytest.mark.parametrize("machine", MACHINES)
def test_suffix_decoding_costs_little_where_nothing_repeats(machine, requests):
    replies = [random_text(1000, seed) for seed in range(requests)]
    assert share_of_the_best(machine, suffixes, replies, [0]) > 0.98


@pytest.mark.parametrize("requests", [1, slow(4)])
@pytest.mark.parametrize("machine", ["8B", slow("CPU"), slow("360M"), slow("MoE")])
def test_a_drafter_on_the_device_comes_close_to_the_best_fixed_length(machine, requests):
    replies = [random_text(1000, seed) for seed in range(requests)]
    assert share_of_the_best(machine, guesser(machine, 0.8), replies, [0, 1, 3, 7]) > 0.9


@pytest.mark.parametrize("requests", [1, slow(4)])
@pytest.mark.parametrize("machine", ["MoE", slow("360M"), slow("8B"), slow("CPU")])
def test_a_drafter_that_is_never_right_costs_little(machine, requests):
    replies = [random_text(2000, seed) for seed in range(requests)]
    assert share_of_the_best(machine, guesser(machine, 0), replies, [0]) > 0.98


@pytest.mark.parametrize(("machine", "times"), [slow("8B", DRAFTERS["8B"]), ("CPU", (2, 0, 0.3))])
def test_a_drafter_that_was_given_up_on_is_taken_up_again_even_if_it_must_catch_up(machine, times):
    simulation = Simulation(MACHINES[machine], lambda backend: Guesser(backend, 7, 0, *times))
    plain = simulation.milliseconds([random_text(2000)])
    simulation.drafter.right = 0.9
    assert simulation.milliseconds([random_text(2000)]) < plain / 1.4


@pytest.mark.parametrize(("machine", "gain"), [("360M", 2), slow("8B", 5), slow("CPU", 2.5)])
def test_suffix_decoding_follows_replies_that_repeat_and_that_do_not(machine, gain):
    simulation = Simulation(MACHINES[machine], suffixes)
    plain = fixed(machine, suffixes, 0).milliseconds([random_text(1000)])
    for seed in 0, 10:
        assert simulation.milliseconds([random_text(1000, seed)]) < 1.1 * plain
        assert simulation.milliseconds([edited_text(1000, seed + 1)]) < plain / gain


@pytest.mark.slow
def test_a_batch_with_no_arithmetic_to_spare_loses_little_to_a_good_drafter():
    replies = [random_text(1000, seed) for seed in range(16)]
    assert share_of_the_best("CPU", guesser("CPU", 0.7), replies, [0]) > 0.98
