"""The files that people download: checkpoints, quantised formats and tokenizers."""
