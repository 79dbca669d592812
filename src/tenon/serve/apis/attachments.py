"""Pictures and sounds, as each API spells them."""

from collections.abc import Iterable

from tenon.chat.attachments import Attachment
from tenon.errors import TenonError
from tenon.media import sources
from tenon.media.library import MOST_ITEMS
from tenon.media.prompts import Senses
from tenon.models.senses import AUDIO, IMAGE
from tenon.serve.errors import Json
from tenon.serve.fields import Fields

Item = str | Attachment
KINDS = {"image_url": IMAGE, "input_image": IMAGE, "image": IMAGE, "input_audio": AUDIO}
NO_FILES = "This server keeps no files. Send the data itself."


def attachment_of(part: Fields, part_type: str) -> Attachment:
    if part_type == "input_audio":
        source = sources.as_data_url(part.section("input_audio").need("data", str))
    elif part_type == "image":
        given = part.section("source")
        is_url = given.choice("type", "base64", "url", required=True) == "url"
        source = given.need("url", str) if is_url else sources.as_data_url(given.need("data", str))
    else:
        part.only("file_id", remedy=NO_FILES)
        is_nested = part.holds("image_url", dict)
        source = part.section("image_url").need("url", str) if is_nested else part.need("image_url", str)
    return Attachment(KINDS[part_type], source, part.path)


def content_from(items: Iterable[Item], separator: str) -> str | list[Json | Attachment]:
    """A message's content. `separator` goes between texts that follow each other."""
    texts: list[list[str]] = [[]]
    attachments = []
    for item in items:
        if isinstance(item, str):
            texts[-1].append(item)
        else:
            attachments.append(item)
            texts.append([])
    first, *others = (separator.join(run) for run in texts)
    parts: list[Json | Attachment] = [{"type": "text", "text": first}]
    for attachment, text in zip(attachments, others, strict=True):
        parts += [attachment, {"type": "text", "text": text}]
    return parts if attachments else first


def with_readable_results(messages: list[Json], senses: Senses, access: sources.Access) -> list[Json]:
    """What the model cannot read in a tool's result is named, not refused: an agent could never get it out of its
    history. Past the limit on their number nothing is looked at, as the request is about to be refused."""
    looked_at = 0

    def readable(part: Json | Attachment) -> Item:
        nonlocal looked_at
        if not isinstance(part, Attachment):
            return str(part["text"])
        if part.kind not in senses.kinds:
            return f"[{part.kind} omitted: only text can be read]"
        looked_at += 1
        try:
            if looked_at <= MOST_ITEMS:
                part = senses.checked(part, access)
        except TenonError as error:
            return f"[{part.kind} omitted: {str(error).partition('. ')[0]}]"
        return part

    return [
        message | {"content": content_from(filter(None, map(readable, message["content"])), "\n")}
        if message["role"] == "tool" and isinstance(message["content"], list)
        else message
        for message in messages
    ]
