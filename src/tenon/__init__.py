"""Tenon: an LLM inference engine cut to fit one model on one machine."""

from tenon.completion import Completion, Piece
from tenon.core.step import Logprob
from tenon.errors import TenonError
from tenon.formats.tokenizer import load_tokenizer
from tenon.llm import LLM

__all__ = ["LLM", "Completion", "Logprob", "Piece", "TenonError", "load_tokenizer"]
