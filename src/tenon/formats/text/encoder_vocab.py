"""The vocabularies of text encoders, assembled from a GGUF's list of tokens: WordPiece and SentencePiece's Unigram."""

from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from tenon.formats.text import vocab
from tenon.formats.text.deferred_merges import SPACE_MARK, ids_of
from tenon.formats.text.vocab import Alphabet, Vocabulary


def wordpiece_vocabulary(
    tokens: Sequence[str], types: Sequence[int], unknown: int, lowercase: bool, strip_accents: bool
) -> Vocabulary:
    """BERT's. A GGUF marks the tokens that start a word, where WordPiece marks those that do not."""
    entries = [
        token[1:] if token.startswith(SPACE_MARK) else f"##{token}" if kind == vocab.NORMAL else token
        for token, kind in zip(tokens, types, strict=True)
    ]
    backend = tokenizers.Tokenizer(models.WordPiece(ids_of(entries), unk_token=entries[unknown]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    vocabulary = vocab.assemble(backend, Alphabet.WORDPIECE, entries, types)
    vocabulary.strips_first_space = True
    return vocabulary


def unigram_vocabulary(
    tokens: Sequence[str], types: Sequence[int], scores: Sequence[float], unknown: int, charsmap: bytes
) -> Vocabulary:
    """XLM-RoBERTa's. `charsmap` is SentencePiece's compiled normaliser, and may be empty."""
    backend = tokenizers.Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown, False))
    compiled = [normalizers.Precompiled(charsmap)] if charsmap else []
    backend.normalizer = normalizers.Sequence([*compiled, normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    vocabulary = vocab.assemble(backend, Alphabet.SENTENCEPIECE, tokens, types)
    vocabulary.strips_first_space = True
    return vocabulary
