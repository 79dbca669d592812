"""A real server on a loopback port, around a model that says what the test tells it to."""

import contextlib
import json
import os
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import anthropic
import httpx
import numpy as np
import openai
import safetensors.numpy
import tiny_vocab
from fakes import Fake
from prometheus_client.parser import text_string_to_metric_families

import tenon
from tenon.core.ir.graph import MAIN_PASS
from tenon.llm import runtime_of
from tenon.serve.apis.served import Served
from tenon.serve.model_pool import ModelPool, Slot
from tenon.serve.server import Server, bind
from tenon.serve.settings import Settings

PATIENCE = 60  # seconds; only a hang takes this long
CONTEXT, VOCAB = 2048, 1536
TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}
Call them in <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if reasoning_effort in ['low', 'medium', 'high'] %}[effort {{ reasoning_effort }}]{% endif %}
{%- if mood %}[mood {{ mood }}]{% endif %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""
HELLO = [{"role": "user", "content": "Hello"}]
# The least that each generating route takes.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello", "max_tokens": CONTEXT},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}


def write_model(folder, context=CONTEXT):
    """The smallest checkpoint that loads. It has a BOS, and turn markers that are control tokens."""
    special = ("<s>", "<|im_start|>", "<|im_end|>")
    added = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tiny_vocab.write_folder(folder, special, added, adds_bos=True, eos_token="<|im_end|>", chat_template=TEMPLATE)
    config = {
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 1, "max_position_embeddings": context, "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (VOCAB, 32), "norm": (32,)} | {f"layers.0.{name}": (32, 32) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


class ScriptedBackend(Fake):
    """Goes on with the longest start of its script that the history ends in, and then ends its turn."""

    lead = 40  # of the script's logit over the others: enough that a sampled reply keeps to the script too

    def __init__(self):
        super().__init__(self._logits)
        self.script, self.fault = [], None
        self._turns = None  # a semaphore, while the test lets it take only so many steps

    def spare_bytes(self):
        return 1024  # a page is a byte

    def hold(self):
        self._turns = threading.Semaphore(0)

    def allow(self, steps):
        self._turns.release(steps)

    def release(self):
        turns, self._turns = self._turns, None
        if turns:
            turns.release()

    def launch(self, chunks, pass_name=MAIN_PASS):
        if turns := self._turns:
            assert turns.acquire(timeout=PATIENCE)
        if self.fault:
            raise self.fault
        self.steps.clear()
        return super().launch(chunks, pass_name)

    def _logits(self, history):
        script = self.script
        said = next(n for n in range(len(script), -1, -1) if n == 0 or history[-n:] == script[:n])
        logits = np.linspace(0, -1, VOCAB, dtype=np.float32)
        logits[script[said] if said < len(script) else self.end] = self.lead
        return logits


class Clients:
    """The official clients, which here check every reply against their own types, and a plain one."""

    def connect(self, url, key=None):
        self.url = url
        settings = {"api_key": key or "unused", "max_retries": 0, "_strict_response_validation": True, "timeout": 600}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=url, **settings)
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)

    def disconnect(self):
        for client in self.openai, self.anthropic, self.http:
            client.close()

    def post(self, route, **fields):
        return self.http.post(route, json=BODIES.get(route, {}) | fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"tenon_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def open_socket(self, route, headers="", buffer=None, **fields):
        """Sends a request, and leaves the test to read the answer or not."""
        body = json.dumps(BODIES[route] | fields)
        return self.send_raw(f"POST {route} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}", buffer)

    def send_raw(self, text, buffer=None):
        connection, url = socket.socket(), httpx.URL(self.url)
        connection.settimeout(PATIENCE)
        if buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        connection.connect((url.host, url.port))
        connection.sendall(text.replace("\r\n", "\r\nHost: localhost\r\nConnection: close\r\n", 1).encode())
        return connection


class Site(Clients):
    def __init__(self, llm, settings, stack, fetches_media=False):
        self.llm = llm
        self.runtime = runtime_of(llm)
        self.engine = self.runtime.engine
        self.model = self.engine.backend
        self.prompts = []  # the ids of every request that reached the engine
        submit = self.engine.submit
        self.engine.submit = lambda request: (self.prompts.append(request.tokens.copy()), submit(request))
        urls = queue.Queue()
        pool = ModelPool([slot := Slot("tiny", self.runtime.config)])
        slot.served = Served(self.runtime, "tiny", fetches_media, responses=pool.responses)
        self.server = Server(pool, settings, urls.put)
        self.thread = threading.Thread(target=self.server.run, args=([stack.enter_context(bind(settings))],))
        self.thread.start()
        stack.callback(self._stop)
        self.connect(urls.get(timeout=PATIENCE), *settings.api_keys[:1])

    def says(self, text):
        self.model.script = self.llm.tokenizer.encode(text)

    @property
    def prompt(self):
        """The last request's, with its control tokens written out."""
        names = {control.id: text.encode() for text, control in self.llm.tokenizer.controls.items()}
        return b"".join(names.get(id) or self.llm.tokenizer.token_bytes(id) for id in self.prompts[-1]).decode()

    def assert_all_returned(self):
        until(
            lambda: (
                not self.engine.busy
                and not self.server.engine_thread._subscriptions
                and not self.server.server_state.tasks
            )
        )
        self.engine.scheduler.pool.check([])
        assert not self.server.engine_thread._preparing

    def _stop(self):
        if isinstance(self.model, ScriptedBackend):
            self.model.release()
        self.server.handle_exit(0, None)
        self.server.handle_exit(0, None)
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()
        self.disconnect()


@contextlib.contextmanager
def serving(llm, fetches_media=False, **settings):
    with llm, contextlib.ExitStack() as stack:
        yield Site(llm, Settings(port=0, **settings), stack, fetches_media)


def scripted_llm(folder, **arguments):
    backend = ScriptedBackend()
    with mock.patch("tenon.load.engine.open_backend", return_value=backend):
        llm = tenon.LLM(folder, **arguments)
    backend.end = llm.tokenizer.controls["<|im_end|>"].id
    return llm


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(65536), b"")).decode()


def events_of(response):
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def refusal(response, status=400):
    """The message, once the error is seen to have its API's shape."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith("/v1/messages"):
        assert body["type"] == "error" and body["error"].keys() == {"type", "message"}
    else:
        assert body.keys() == {"error"} and body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]


@contextlib.contextmanager
def command(*arguments, **environment):
    """`tenon serve` as a process of its own. Yields it, and clients for it."""
    line = [sys.executable, "-m", "tenon", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            said = ""
            while not (ready := re.search(r"Serving .* at (\S+)\n", said)):
                said += (more := process.stderr.readline())
                assert more, said
            clients = Clients()
            clients.connect(ready[1], *environment.get("TENON_API_KEY", "").split()[:1])
            yield process, clients
            clients.disconnect()
        finally:
            process.kill()
