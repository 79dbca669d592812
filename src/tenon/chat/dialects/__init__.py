"""How each family of models writes its reasoning and its tool calls."""

from tenon.chat.dialects import deepseek, inkling
from tenon.chat.dialects.base import Dialect, Parser
from tenon.chat.dialects.events import Call, Content, Event, Reasoning
from tenon.chat.dialects.gemma import Gemma
from tenon.chat.dialects.granite import Granite
from tenon.chat.dialects.harmony import Harmony
from tenon.chat.dialects.hermes import Hermes
from tenon.chat.dialects.key_value import Glm, MiniMax
from tenon.chat.dialects.llama import Llama
from tenon.chat.dialects.mistral import Mistral
from tenon.chat.dialects.named_json import DeepSeekR1, DeepSeekV3, Kimi
from tenon.chat.dialects.pythonic import Pythonic
from tenon.chat.dialects.qwen_xml import QwenXml
from tenon.formats.text.tokenizer import Tokenizer

__all__ = ["Call", "Content", "Dialect", "Event", "Hermes", "Parser", "Reasoning", "detect", "templates_of"]

# A template has the first dialect whose signs it holds, all of them.
_SIGNS: list[tuple[type[Dialect], tuple[str, ...]]] = [
    (Harmony, ("<|channel|>", "<|message|>")),
    (inkling.Inkling, ("<|message_model|>",)),
    (Gemma, ("<|tool_call>",)),
    (deepseek.DeepSeek, (deepseek.DSML,)),
    (DeepSeekR1, (DeepSeekR1.call_open, DeepSeekR1.separator, "```json")),
    (DeepSeekV3, (DeepSeekV3.call_open, DeepSeekV3.separator)),
    (Kimi, (Kimi.call_open, Kimi.separator)),
    (MiniMax, ("<minimax:tool_call>",)),
    (Glm, ("<tool_call>", "<arg_key>")),
    (Pythonic, (Pythonic.call_open,)),
    (Granite, ("<|start_of_role|>", Granite.call_open)),
    (QwenXml, ("<tool_call>", "<function=", "<parameter=")),
    (Hermes, ("<tool_call>",)),
    (Mistral, ("[TOOL_CALLS]",)),
    (Llama, ("<|start_header_id|>", "ipython", "tools")),
]


def detect(tokenizer: Tokenizer, source: str) -> Dialect | None:
    """The dialect whose signs the chat template `source` holds. Only reading a rendered call can confirm it."""
    if source == deepseek.TEMPLATE:
        return deepseek.DeepSeek(tokenizer, source)
    if "List of tools: " in source and tokenizer.find_controls(Pythonic.call_open):  # its templates may write no call
        return Pythonic(tokenizer, source)
    return next((kind(tokenizer, source) for kind, signs in _SIGNS if all(sign in source for sign in signs)), None)


def templates_of(tokenizer: Tokenizer, given: str | None) -> dict[str, str]:
    """The chat templates by name: the one that was given, or the checkpoint's, or Tenon's own for this vocabulary."""
    sources = tokenizer.chat_templates if given is None else {"default": given}
    if not sources and deepseek.has_vocabulary(tokenizer):
        return {"default": deepseek.TEMPLATE}
    for name, alias in inkling.ALIASES.items():
        if alias in tokenizer.controls and name not in tokenizer.controls:
            sources = {key: source.replace(name, alias) for key, source in sources.items()}
    return sources
