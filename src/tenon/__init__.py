"""Tenon: an LLM inference engine cut to fit one model on one machine."""
