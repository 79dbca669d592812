"""`tenon run` with a prompt: what goes in, what comes out where, and how it ends."""

import dataclasses
import inspect
import json
import os
import signal
import subprocess
import sys

import pytest
import typer
from command import HOSTILE, THOUGHT, Terminal, assert_refused, forcing, run, start, without_progress, write_model

from tenon import LLM
from tenon.cli import run as run_module
from tenon.cli.app import app
from tenon.cli.options import SamplingFlags, parse_size
from tenon.config import EngineConfig
from tenon.frontend.options import RawOptions

SHORT = ["--max-tokens", 6]
MODEL_FLAGS = {
    "--adapter", "--prefix-cache-dir", "--prefix-cache-bytes", "--fp8-activations", "--no-fp8-activations",
    "--revision", "--tokenizer",
    "--device", "--quant", "--context", "--threads", "--cache-bytes", "--prefix-cache", "--no-prefix-cache",
    "--chat-template", "--draft", "--draft-quant", "--tp", "--kv-dtype", "--draft-tokens", "--gpu-memory",
    "--deterministic", "--no-deterministic", "--image-tokens", "--plugin", "--special-token",
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as llm:
        yield llm


def user(text):
    return [{"role": "user", "content": text}]


def reply_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_the_reply_is_on_stdout_and_the_statistics_on_stderr(model, llm, capsys):
    outcome = run(capsys, "run", model, "Hello", "--system", "world", *SHORT)
    expected = llm.chat([{"role": "system", "content": "world"}, *user("Hello")], max_tokens=6)
    assert (outcome.status, outcome.out) == (0, expected.text.removesuffix("\n") + "\n")
    assert outcome.err.startswith(f"prompt {expected.prompt_tokens} tokens in ")
    assert "; reply 6 tokens at " in outcome.err and outcome.err.endswith("; cut at --max-tokens\n")


def test_a_reply_that_fills_the_context_says_so(model, capsys):
    outcome = run(capsys, "run", model, "Hello", "--context", 40, "--ignore-eos")
    assert outcome.status == 0 and outcome.err.endswith("the context of 40 is full\n")


def test_the_arguments_of_llm_are_the_fields_of_engine_config():
    def defaults(function):
        return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}

    assert defaults(LLM) == defaults(EngineConfig)


@pytest.mark.parametrize("name", ["run", "serve", "bench", "tune", "eval", "info"])
def test_the_model_flags(name):
    parameters = typer.main.get_command(app).commands[name].params
    in_panel = [one for one in parameters if one.rich_help_panel == "Model"]
    assert {flag for one in in_panel for flag in (*one.opts, *one.secondary_opts)} == MODEL_FLAGS
    assert {one.name: one.default for one in in_panel} == {
        argument: parameter.default
        for argument, parameter in inspect.signature(LLM).parameters.items()
        if argument not in ("model", "hooks", "taps", "transforms")
    }


def test_no_command_measures_the_base_in_place_of_an_adapter(model, capsys):
    for command, *more in ["bench"], ["tune"], ["eval", "--text", __file__]:
        assert_refused(run(capsys, command, model, "--adapter", "a=b", *more), "as the MODEL")


def test_every_option_has_a_flag():
    for_several_requests = {"adapter", "cache_salt", "priority"}
    only_in_python = {"taps", "prompt_logprobs", *for_several_requests}
    assert dataclasses.asdict(SamplingFlags()).keys() == RawOptions.__annotations__.keys() - only_in_python


def test_sampling_flags_reach_the_sampler(model, llm, capsys):
    options = {
        "max_tokens": 30, "temperature": 1.5, "top_k": 200, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3,
        "presence_penalty": 0.2, "frequency_penalty": -0.4, "seed": 7, "logprobs": 2,
    }  # fmt: skip
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    biases = ["--logit-bias", "5=3", "--logit-bias", "6=-inf"]
    reply = reply_of(run(capsys, "run", model, "Hello", "--json", *flags, *biases))
    expected = llm.chat(user("Hello"), logit_bias={5: 3, 6: -float("inf")}, **options)
    assert reply["token_ids"] == expected.token_ids and reply["text"] == expected.text
    assert [one["logprob"] for one in reply["logprobs"]] == [one.logprob for one in expected.logprobs]


def test_stop_strings(model, capsys):
    outcome = run(capsys, "run", model, "Hi", *forcing(model, "Hello"), "--stop", "zz", "--stop", "oH", *SHORT)
    assert outcome.out == "Hell\n" and "cut" not in outcome.err


def test_structured_replies(model, capsys, tmp_path):
    (tmp_path / "schema").write_text('{"const": [1]}', encoding="utf-16")
    (tmp_path / "grammar").write_text('start: "[" "1" "]"\n')
    for flag, value in [
        ("--json-schema", '{"const": [1]}'),
        ("--json-schema", tmp_path / "schema"),
        ("--regex", r"\[1\]"),
        ("--grammar", tmp_path / "grammar"),
    ]:
        assert json.loads(run(capsys, "run", model, "Hi", flag, value).out) == [1]


@pytest.mark.parametrize(
    ("piped", "prompt", "text"),
    [
        (b"Hello\r\nworld\r\n", [], "Hello\nworld"),
        ("日本語\n".encode("utf-16"), ["Hello"], "日本語\n\nHello"),
        (b"", ["Hello"], "Hello"),
    ],
)
def test_piped_text_comes_before_the_prompt(model, llm, capsys, piped, prompt, text):
    reply = reply_of(run(capsys, "run", model, *prompt, "--json", *SHORT, piped=piped))
    expected = llm.chat(user(text), max_tokens=6)
    assert (reply["prompt_tokens"], reply["token_ids"]) == (expected.prompt_tokens, expected.token_ids)


def test_a_quiet_pipe_is_waited_for_with_a_notice(model, llm):
    with start("run", model, "Hello", "--json", *SHORT, stdin=subprocess.PIPE) as process:
        assert f"<{os.devnull}".encode() in process.stderr.readline()
        out, _ = process.communicate(b"world")
    assert json.loads(out)["prompt_tokens"] == llm.chat(user("world\n\nHello"), max_tokens=1).prompt_tokens


def test_endless_piped_text_is_refused(model, capsys, monkeypatch):
    monkeypatch.setattr(run_module, "MAX_PIPED_CHARACTERS", 10)
    assert_refused(run(capsys, "run", model, piped=b"y\n" * 6), "over 10 characters")


def test_raw_prompts_and_base_models(model, llm, capsys, tmp_path):
    expected = llm.generate("<s>Hello", max_tokens=6).token_ids
    assert reply_of(run(capsys, "run", model, "<s>Hello", "--raw", "--json", *SHORT))["token_ids"] == expected
    base = write_model(tmp_path, template=None)
    outcome = run(capsys, "run", base, "<s>Hello", "--json", *SHORT)
    assert reply_of(outcome)["token_ids"] == expected and "no chat template" in outcome.err
    assert_refused(run(capsys, "run", base, "Hello", "--system", "x", *SHORT), "--chat-template")


@pytest.mark.parametrize(
    ("flags", "options"),
    [(["--no-think"], {"think": False}), (["--reasoning-effort=low"], {"reasoning_effort": "low"})],
)
def test_a_template_from_a_file_or_the_flag_sees_the_switches(model, capsys, tmp_path, flags, options):
    template = "{{ messages[0].content }}{{ enable_thinking }}{{ reasoning_effort }}"
    (tmp_path / "template").write_text(template, encoding="utf-8-sig")
    with LLM(model, chat_template=template) as llm:
        plain, expected = (llm.chat(user("Hi"), max_tokens=6, **given).token_ids for given in ({}, options))
    for given in template, tmp_path / "template":
        reply = reply_of(run(capsys, "run", model, "Hi", "--chat-template", given, "--json", *flags, *SHORT))
        assert reply["token_ids"] == expected != plain


def test_reasoning_is_kept_off_stdout(model, capsys):
    outcome = run(capsys, "run", model, "Hi", *forcing(model, THOUGHT), "--max-tokens", 1)
    assert outcome.out == "Yes\n" and outcome.err.startswith("hmm\n\nprompt ")


def test_a_pipe_gets_the_exact_text_and_a_terminal_no_escape_codes(model, capsys):
    arguments = "run", model, "Hi", *forcing(model, HOSTILE), "--max-tokens", 1
    assert run(capsys, *arguments).out == HOSTILE + "\n"
    with Terminal(*arguments) as terminal:
        outcome = terminal.finish()
    assert outcome.status == 0
    assert "\\x1b[2J\\x1b]0;title\\x07\\x9b31m[red]x[/red]\r\n\x1b[2mprompt " in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "The prompt is empty"),
        ([""], "The prompt is empty"),
        (["Hi", "--temperature", -1], "temperature must be"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--max-tokens", -1], "max_tokens must be"),
        (["Hi", "--logit-bias", "five"], "such as 42=-5"),
        (["Hi", "--logit-bias", "99999=1"], "token id in logit_bias"),
        (["Hi", "--logprobs", 1], "Add --json"),
        (["Hi", "--json-schema", "{'a'}"], "not valid JSON"),
        (["Hi", "--json-schema", "absent.json"], "Cannot read absent.json"),
        (["Hi", "--raw", "--no-think"], "--no-think works through"),
        (["Hi", "--quant", "q9"], "no quant format"),
        (["Hi", "--device", "abacus"], "no device 'abacus'"),
        (["Hi", "--threads", 0], "threads must be"),
        (["Hi", "--cache-bytes", "1kB"], "Raise cache_bytes"),
        (["Hi", "--chat-template", "absent.jinja"], "Cannot read absent.jinja"),
        (["Hi " * 50, "--context", 32], "the context holds 32"),
        (["caf\udce9"], "not valid Unicode"),
    ],
)
def test_a_refusal_is_one_line(model, capsys, arguments, message):
    assert_refused(run(capsys, "run", model, *arguments), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('```json\n{"const": 1}\n```\n', "line 1 .* at '```json'"),
        ('{\n// one\n"const": 1}', "line 2 .* at '// one'"),
        ("", "at the end of the text"),
    ],
)
def test_a_schema_file_that_is_not_json_is_refused_with_the_text_at_fault(capsys, tmp_path, text, message):
    (tmp_path / "schema").write_text(text)
    assert_refused(run(capsys, "run", "./absent", "Hi", "--json-schema", tmp_path / "schema"), message)


def test_an_absent_model_and_a_malformed_flag(capsys):
    assert_refused(run(capsys, "run", "./absent", "Hi"), r"no file or folder \./absent")
    outcome = run(capsys, "run", "./absent", "Hi", "--cache-bytes", "lots")
    assert outcome.status == 2 and "not a size" in outcome.err


def test_sizes():
    assert list(map(parse_size, ["12", "2GB", "1.5 GiB", ".5m"])) == [12, 2 * 10**9, 3 << 29, 500_000]


def endless(model):
    return start("run", model, "Hi", *forcing(model, "Hello"))


def test_ctrl_c_ends_quietly(model):
    with endless(model) as process:
        assert process.stdout.read(5) == b"Hello"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, without_progress(err)) == (130, "")


def test_a_closed_pipe_ends_quietly(model):
    with endless(model) as process:
        assert process.stdout.read(5) == b"Hello"
        process.stdout.close()
        assert (without_progress(process.stderr.read()), process.wait()) == ("", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_full_disk_is_an_error(model):
    with open("/dev/full", "w") as full, start("run", model, "Hi", *SHORT, stdout=full) as process:
        assert without_progress(process.stderr.read()).startswith("error: Cannot write the output")
        assert process.wait() == 1


def test_closed_streams_are_no_error(model):
    command = [sys.executable, "-m", "tenon", "run", model, "Hi", *map(str, SHORT)]
    done = subprocess.run(["sh", "-c", '"$@" <&- >&-', "sh", *command], capture_output=True)
    assert done.returncode == 0 and without_progress(done.stderr).startswith("prompt ")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tenon", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time:")}


def test_nothing_slow_is_imported_before_it_is_needed(model):
    slow = {"rich", "torch", "transformers", "gguf", "httpx", "llguidance", "starlette", "huggingface_hub.hf_api"}
    modules = imported_by("run", model, "Hi", *SHORT)
    assert "numpy" in modules and not modules & slow
    assert not imported_by("--version") & {"numpy", "tokenizers", *slow}
    assert not imported_by("run", "--help") & {"numpy", "tokenizers", *slow - {"rich"}}
