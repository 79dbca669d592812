"""How each family of models writes its reasoning and its tool calls."""

from tenon.chat.dialects.base import Dialect, Parser
from tenon.chat.dialects.events import Call, Content, Event, Reasoning
from tenon.chat.dialects.hermes import Hermes
from tenon.formats.tokenizer import Tokenizer

__all__ = ["Call", "Content", "Dialect", "Event", "Parser", "Reasoning", "detect"]


def detect(tokenizer: Tokenizer, source: str) -> Dialect:
    """The dialect that the chat template `source` writes."""
    return Hermes(tokenizer, source)
