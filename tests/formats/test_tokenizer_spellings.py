"""tekken.json, a tokenizer from another model, and the merges that a huge vocabulary puts off."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_vocab
import tokenizers
from tokenizers import decoders, models, normalizers, trainers

import tenon
from tenon.chat.template import ChatTemplate
from tenon.formats.text import deferred_merges, json_cache
from tenon.formats.text.vocab import SPLIT_RULES

WORDS = [bytes([byte]) for byte in range(256)] + [b"ab", b"bc", b"abc", b" a", b"12", "é".encode(), b"unused"]
TEKKEN = {
    "config": {"pattern": r" ?\p{L}+|\p{N}|.", "default_vocab_size": 292, "default_num_special_tokens": 30},
    "vocab": [{"rank": rank, "token_bytes": base64.b64encode(word).decode()} for rank, word in enumerate(WORDS)],
}


def tekken(folder, version="v7", **changes):
    file = TEKKEN | {"config": TEKKEN["config"] | {"version": version}} | changes
    (folder / "tekken.json").write_text(json.dumps(file))
    return tenon.load_tokenizer(folder)


def test_tekken_merges_by_rank(tmp_path):
    tokenizer = tekken(tmp_path)
    words = [b"abc", b"d", b" ", b"ab", b"1", b"2", "é".encode()]
    assert tokenizer.encode_prompt("[INST]abcd ab12é") == [1, 3, *(30 + WORDS.index(word) for word in words)]
    assert (tokenizer.size, tokenizer.end_ids) == (292, {2})
    assert tokenizer.decode(tokenizer.encode("[INST] 日本")) == "[INST] 日本"


def test_tekken_brings_the_template_of_its_version(tmp_path):
    tokenizer = tekken(tmp_path)
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    text = "[SYSTEM_PROMPT]system[/SYSTEM_PROMPT][INST]user[/INST]assistant</s>[INST]user[/INST]"
    assert ChatTemplate(tokenizer).encode(messages) == tokenizer.encode_prompt(text)
    assert tekken(tmp_path, "v99").chat_template is None


@pytest.mark.parametrize(
    "changes",
    [
        {"config": {}},
        {"vocab": TEKKEN["vocab"][1:]},
        {"vocab": [entry | {"token_bytes": "?"} for entry in TEKKEN["vocab"]]},
        {"special_tokens": [{"rank": 30, "token_str": "<s>"}]},
        {"config": TEKKEN["config"] | {"pattern": "("}},
    ],
    ids=range(5),
)
def test_a_damaged_tekken_file_is_refused(tmp_path, changes):
    with pytest.raises(tenon.TenonError, match="Cannot load the tokenizer"):
        tekken(tmp_path, **changes)


def test_a_model_takes_the_tokenizer_of_another(tiny_folder, tmp_path):
    tokenizer = tekken(tmp_path)
    with tenon.LLM(tiny_folder("llama"), "reference", cache_bytes=1 << 24, tokenizer=tmp_path) as llm:
        given, as_ids = (llm.generate(prompt, max_tokens=3) for prompt in ("abc", tokenizer.encode_prompt("abc")))
        assert given.token_ids == as_ids.token_ids and given.text == tokenizer.decode(given.token_ids)
    tiny_vocab.write_folder(tmp_path)
    with pytest.raises(tenon.TenonError, match="Give the tokenizer that it was trained with"):
        tenon.LLM(tiny_folder("llama"), "reference", tokenizer=tmp_path)


def test_every_split_rule_keeps_all_of_a_text():
    text = "".join(tiny_vocab.FRAGMENTS).replace("e\u0301", "")
    for name in {rule: name for name, rule in SPLIT_RULES.items()}.values():
        tokenizer = tiny_vocab.gguf_tokenizer(pre=name)
        assert tokenizer.decode(tokenizer.encode(text)) == text, name


def test_kimi_splits_as_its_own_tokenizer_does():
    """The words are those that tiktoken cuts with the pattern of tokenization_kimi.py."""
    words = ["Kimi", "是", "Mc", "Donald's", "的", "123", "45", "個々", "ひらがな", "漢字", " ", "中文", "./\n", "/x"]
    (pattern,) = SPLIT_RULES["kimi-k2"].patterns
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    assert [word for word, _ in split.pre_tokenize_str("".join(words))] == words


def test_deepseek_llm_has_letters_and_punctuation_of_its_own():
    words = ["Gr", "öß", "e", " ΩԱ", "բգ", "?!", " \uff08", "中文한글", "1", "2", "\n", " x", "  "]
    splits = [
        tokenizers.pre_tokenizers.Split(tokenizers.Regex(x), "isolated") for x in SPLIT_RULES["deepseek-llm"].patterns
    ]
    cut = tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str("".join(words))
    assert [word for word, _ in cut] == words


@pytest.fixture(scope="module")
def like_gemma():
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.ByteFallback()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=deferred_merges.BYTE_TOKENS, show_progress=False)
    backend.train_from_iterator([text.replace("🦙", "") for text in tiny_vocab.awkward_texts(500, seed=1)], trainer)
    return json.loads(backend.to_str()) | {"added_tokens": []}


@pytest.mark.parametrize("source", ["tokenizer.json", "gemma4", "llama"])
def test_deferred_merges_give_the_same_ids(like_gemma, source, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_CACHE", str(tmp_path / "cache"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(like_gemma))
    ids, merges = like_gemma["model"]["vocab"], [" ".join(pair) for pair in like_gemma["model"]["merges"]]
    fields = {"tokens": list(ids), "token_type": None, "merges": merges, "scores": [-float(id) for id in ids.values()]}

    def load():
        if source == "tokenizer.json":
            return tenon.load_tokenizer(tmp_path)
        return tiny_vocab.gguf_tokenizer(model=source, **fields)

    whole = load()
    monkeypatch.setattr(json_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(deferred_merges, "MIN_TOKENS", 0)
    partial, texts = load(), tiny_vocab.awkward_texts(60)
    assert whole._vocabulary.deferred is None
    for some, is_whole in (texts[:10], False), (texts, True):
        with ThreadPoolExecutor(4) as threads:
            encoded = list(threads.map(partial.encode, some))
        assert encoded == list(map(whole.encode, some)) and partial._vocabulary.deferred._is_whole == is_whole
        assert partial.decode(range(partial.size)) == whole.decode(range(whole.size))
    warmed = load()
    warmed.warm_up()
    assert warmed._vocabulary.deferred._is_whole and warmed.encode(texts[1]) == whole.encode(texts[1])


def test_deferred_tokens_keep_the_ids_that_the_settings_add(like_gemma, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_CACHE", str(tmp_path / "cache"))
    backend = tokenizers.Tokenizer.from_str(json.dumps(like_gemma))
    backend.add_special_tokens(["<beyond>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    config = {"added_tokens_decoder": {size: {"content": "<turn>", "special": True}}, "eos_token": "Hello"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    whole = tenon.load_tokenizer(tmp_path)
    monkeypatch.setattr(json_cache, "MIN_BYTES", 0)
    partial = tenon.load_tokenizer(tmp_path)
    assert partial._vocabulary.deferred and (partial.size, partial.end_ids) == (size + 1, whole.end_ids)
    assert partial.encode_prompt("<beyond><turn>world") == [size - 1, size, *whole.encode("world")]
