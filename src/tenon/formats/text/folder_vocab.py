"""The tokenizer of a Hugging Face folder: tokenizer.json or an older form of it, and the settings saved beside it."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from tenon.formats.files.model_file import ModelFile, read_json, read_optional_json
from tenon.formats.text import json_cache, vocab
from tenon.formats.text.sentencepiece_file import parse_sentencepiece
from tenon.formats.text.tekken_file import tekken_vocabulary
from tenon.formats.text.vocab import SPLIT_RULES, Alphabet, Control, Vocabulary
from tenon.util import log

MAX_FILE_BYTES = 200_000_000  # a tokenizer.json of 260,000 tokens takes about a sixth of this

# vocab.json and merges.txt do not say how to split text into words. The name of the tokenizer's class does.
RULE_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
TIKTOKEN_RESERVED = 256  # ids after those of a tiktoken.model, which the settings may name


def read_folder_vocabulary(folder: Path) -> Vocabulary | None:
    """A folder's vocabulary, or None. Raises ValueError, or the library's own error, if it has a damaged one."""
    readers = {
        "tokenizer.json": _from_json,
        "tokenizer.model": _from_sentencepiece,
        "vocab.json": _from_merges,
        "tekken.json": _from_tekken,
        "tiktoken.model": _from_tiktoken,
    }
    name = next((name for name in readers if (folder / name).exists()), None)
    if name is None:
        return None
    config = _settings(folder)
    vocabulary = readers[name](folder, config)
    _apply_added_tokens(vocabulary, config)

    backend = vocabulary.backend
    vocabulary.named_tokens = _named_tokens(config)
    ids = {name: backend.token_to_id(token) for name, token in vocabulary.named_tokens.items()}
    if vocabulary.bos_id is None:
        vocabulary.bos_id = ids.get("bos_token")
    if isinstance(config.get("add_bos_token"), bool):
        vocabulary.adds_bos = config["add_bos_token"]
    vocabulary.end_ids = frozenset(id for name in ("eos_token", "eot_token") if (id := ids.get(name)) is not None)
    vocabulary.chat_templates |= _chat_templates(folder, config)
    return vocabulary


def _from_json(folder: Path, config: dict[str, Any]) -> Vocabulary:
    data = _read_bytes(folder / "tokenizer.json")
    backend, deferred, tokens = json_cache.deferred(data) or (_parsed(data), None, [])

    def entry(id: int) -> str | None:
        return tokens[id] if id < len(tokens) else backend.id_to_token(id)

    alphabet, strips_first_space = _alphabet(backend)
    vocabulary = Vocabulary(backend, alphabet, entry, {}, {}, strips_first_space, deferred=deferred)
    if backend.post_processor is not None:
        # Whatever the post-processor puts before a text is the BOS.
        probe = tokenizers.Tokenizer(models.WordLevel({"text": 0}, "text"))
        wrapped = backend.post_processor.process(probe.encode("text"))
        if wrapped.special_tokens_mask[0]:
            vocabulary.bos_id, vocabulary.adds_bos = wrapped.ids[0], True
    return vocabulary


def _parsed(data: bytes) -> tokenizers.Tokenizer:
    text = _decoded(data, "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no class of its own for this
        raise ValueError(f"tokenizer.json: {error}") from error
    # Left over from training, these would cut, pad or scramble every prompt.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE) and backend.model.dropout:
        backend.model.dropout = None
    return backend


def _alphabet(backend: tokenizers.Tokenizer) -> tuple[Alphabet, bool]:
    """The alphabet, and whether decoding strips a first space. Streaming needs bytes, which the library hides."""
    steps = {step["type"]: step for step in _steps(backend.decoder, "decoders")}
    if "ByteLevel" in steps:
        return Alphabet.BYTE_LEVEL, False
    if steps.get("WordPiece", {}).get("prefix") == "##":
        return Alphabet.WORDPIECE, True
    if not steps:
        byte_level = any(step["type"] == "ByteLevel" for step in _steps(backend.pre_tokenizer, "pretokenizers"))
        return (Alphabet.BYTE_LEVEL, False) if byte_level else (Alphabet.WORDS, True)
    if unknown := steps.keys() - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise ValueError(
            f"tokenizer.json has a {min(unknown)} decoder; only byte-level, SentencePiece and WordPiece are supported"
        )
    if "Metaspace" in steps:
        return Alphabet.SENTENCEPIECE, steps["Metaspace"]["prepend_scheme"] != "never"
    return Alphabet.SENTENCEPIECE, "Strip" in steps and steps["Strip"]["start"] > 0


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """The settings of each step of a decoder or pre-tokenizer, which is one step or a sequence of them."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return list(settings.get(key, [settings]))


def _from_sentencepiece(folder: Path, config: dict[str, Any]) -> Vocabulary:
    model = parse_sentencepiece(_read_bytes(folder / "tokenizer.model"))
    first_space = model.first_space and config.get("add_prefix_space") is not False
    for name, token in (("bos_token", "<s>"), ("eos_token", "</s>")):
        if token in model.tokens:
            config.setdefault(name, token)
    return vocab.sentencepiece_vocabulary(model.tokens, model.types, model.scores, first_space)


def _from_tekken(folder: Path, config: dict[str, Any]) -> Vocabulary:
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    return tekken_vocabulary(read_json(folder / "tekken.json"))


def _from_tiktoken(folder: Path, config: dict[str, Any]) -> Vocabulary:
    """Kimi's. Its split rule is in the release's Python, so the class has to be the one that we know."""
    if (kind := str(config.get("tokenizer_class"))) != "TikTokenTokenizer":
        raise ValueError(f"a tokenizer of class {kind!r} needs a tokenizer.json")
    lines = [line.split() for line in _read_text(folder / "tiktoken.model").splitlines() if line]
    if not lines or any(line[1:] != [str(rank)] for rank, line in enumerate(lines)):
        raise ValueError("the ranks in tiktoken.model do not count up from 0")
    tokens, merges = vocab.entries_and_merges(word for word, _ in lines)
    types = [vocab.NORMAL] * len(tokens)
    for id in range(len(tokens), len(tokens) + TIKTOKEN_RESERVED):
        entry = config["added_tokens_decoder"].get(str(id), {"content": f"<|reserved_token_{id}|>", "special": True})
        tokens.append(entry["content"])
        types.append(vocab.CONTROL if entry.get("special") else vocab.USER_DEFINED)
    return vocab.byte_level_vocabulary(tokens, types, merges, SPLIT_RULES["kimi-k2"])


def _from_merges(folder: Path, config: dict[str, Any]) -> Vocabulary:
    kind = str(config.get("tokenizer_class", "GPT2Tokenizer")).removesuffix("Fast")
    if kind not in RULE_OF_CLASS:
        raise ValueError(f"a tokenizer of class {kind!r} needs a tokenizer.json")
    ids = read_optional_json(folder / "vocab.json")
    tokens = sorted(ids, key=ids.__getitem__)
    if any(ids[token] != id for id, token in enumerate(tokens)):
        raise ValueError("the ids in vocab.json do not count up from 0")
    lines = _read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return vocab.byte_level_vocabulary(tokens, [vocab.NORMAL] * len(tokens), merges, SPLIT_RULES[RULE_OF_CLASS[kind]])


def _settings(folder: Path) -> dict[str, Any]:
    config = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return read_optional_json(folder / "special_tokens_map.json") | config
    # Before that key existed, two other files had the last word.
    added = {id: {"content": token} for token, id in read_optional_json(folder / "added_tokens.json").items()}
    return config | read_optional_json(folder / "special_tokens_map.json") | {"added_tokens_decoder": added}


def _apply_added_tokens(vocabulary: Vocabulary, config: dict[str, Any]) -> None:
    """Sort the added tokens into control tokens and text. The settings may know some that the main file lacks."""
    backend = vocabulary.backend
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    stated = sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    if vocabulary.deferred:
        named = *_special_tokens(config), *_named_tokens(config).values()
        vocabulary.deferred.name(named, new=[entry["content"] for _, entry in stated])
    for stated_id, entry in stated:
        text = entry["content"]
        if text not in added:
            flags = {flag: bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "special")}
            added[text] = AddedToken(text, normalized=False, **flags)
            backend.add_tokens([added[text]])
        if backend.token_to_id(text) != int(stated_id):
            raise ValueError(f"its files disagree on the id of {text!r}")

    special = {*_special_tokens(config), *vocabulary.controls, *(vocab.TURN_MARKERS & added.keys())}
    promoted = []
    for text in special | added.keys():
        token, id = added.get(text) or AddedToken(text), backend.token_to_id(text)
        if id is None:
            continue
        if token.special or text in special:
            vocabulary.controls[text] = Control(id, token.lstrip, token.rstrip)
            if text in added and not token.special:
                promoted.append(AddedToken(text, special=True, normalized=False))
        elif vocabulary.alphabet is not Alphabet.SENTENCEPIECE:
            vocabulary.literals[id] = text
    if promoted:
        backend.add_special_tokens(promoted)  # so that the library stops finding them in plain text


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {name: text for name, entry in entries.items() if name.endswith("_token") and (text := _text_of(entry))}


def _special_tokens(config: dict[str, Any]) -> Iterator[str]:
    # Some releases pad with an ordinary character, such as "!", which has to stay text.
    yield from (text for name, text in _named_tokens(config).items() if name != "pad_token")
    yield from (entry["content"] for entry in config["added_tokens_decoder"].values() if entry.get("special"))
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            yield from filter(None, map(_text_of, config[key]))


def _text_of(entry: object) -> str | None:
    """The text of a token, which is saved as that, or as an object that holds it."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    saved = config.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    templates = saved if isinstance(saved, dict) else {"default": saved}
    if not all(isinstance(source, str) for source in templates.values()):
        raise ValueError("its chat_template is not text")
    for path in folder.glob("additional_chat_templates/*.jinja"):
        templates[path.stem] = _read_text(path)
    path = folder / "chat_template.jinja"
    if path.exists() and path.stat().st_size:
        templates["default"] = _read_text(path)
    elif path.exists():
        log.notice(f"{path} is empty, so it is ignored.")
    return templates


def _read_text(path: Path) -> str:
    return _decoded(_read_bytes(path), path.name)


def _decoded(data: bytes, name: str) -> str:
    """A file's text. Editors on Windows may leave a byte order mark, UTF-16 or CRLF."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text") from error


def _read_bytes(path: Path) -> bytes:
    file = ModelFile(path)
    if file.size > MAX_FILE_BYTES:
        raise file.damaged(f"{file.size:,} bytes is too large for a tokenizer's file")
    return file.read(0, file.size).tobytes()
