"""A reply is split into reasoning and content in the same way, however it arrives."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenon.chat.reasoning import ReasoningSplitter

PLAIN = "<|im_start|>assistant\n"
OPENED = PLAIN + "<think>\n"


def split(prompt, pieces):
    splitter = ReasoningSplitter(prompt)
    reasoning, content = zip(*map(splitter.push, pieces), splitter.finish(), strict=True)
    return "".join(reasoning), "".join(content)


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        (PLAIN, "\n<think>\na\n\nb\n</think>\n\nc \n", ("a\n\nb", "c \n")),
        (PLAIN, "<think>\n\n</think>\n\nc", ("", "c")),
        (PLAIN, "<think>a</think>b</think><think>c", ("a", "b</think><think>c")),
        (PLAIN, "<think>cut short </thi", ("cut short </thi", "")),
        (PLAIN, "  no block <think>a</think>\n", ("", "  no block <think>a</think>\n")),
        (PLAIN, " <thin", ("", " <thin")),
        (PLAIN, "", ("", "")),
        (OPENED, "a < b\n</think>\n\nc", ("a < b", "c")),
        (OPENED, "<think>\na</think>c", ("a", "c")),
        (OPENED, "</think>c", ("", "c")),
        (OPENED, "<th", ("<th", "")),
        (OPENED + "First, 1 < 2", ", so</think>c", (", so", "c")),
        (OPENED + "\n</think>\n\n", "c", ("", "c")),
        ("What is <think>?<|im_end|>\n" + PLAIN, "c", ("", "c")),
        ("[INST]What is <think>[/INST]", "c", ("", "c")),
        ("User: What is <think>?\nAssistant:", "c", ("", "c")),
    ],
)
def test_examples(prompt, reply, expected):
    assert split(prompt, [reply]) == split(prompt, reply) == expected


def test_text_is_held_back_no_longer_than_needed():
    splitter = ReasoningSplitter(PLAIN)
    pushed = [splitter.push(piece) for piece in ("<think>", "a <", "b", "</think>", "c <", " ")]
    assert pushed == [("", ""), ("a", ""), (" <b", ""), ("", ""), ("", "c <"), ("", " ")]


FRAGMENTS = st.sampled_from(["<think>", "</think>", "<", "</", "<th", "think>", " ", "\n", "a", "é"])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([PLAIN, OPENED]), st.lists(FRAGMENTS).map("".join), st.lists(st.integers(0, 40)))
def test_cuts_do_not_matter(prompt, reply, cuts):
    edges = [0, *sorted(cuts), None]
    pieces = [reply[start:stop] for start, stop in pairwise(edges)]
    assert split(prompt, pieces) == split(prompt, [reply])
    if prompt == PLAIN and not reply.lstrip().startswith("<think>"):
        assert split(prompt, pieces) == ("", reply)
