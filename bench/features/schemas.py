"""The share of JSON Schemas that structured output takes: python -m bench.features.schemas FOLDER [FOLDER ...]

Each JSON file is a schema, or {"schema": ..., "tests": [{"valid": true, "data": ...}, ...]}. Files are counted by their
folder, or by what comes before "---" in their names. No invalid instance may be accepted. A valid one is not if its
required keys are out of the schema's order, or it has others before them. No model is needed.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from bench import recording
from tenon import TenonError
from tenon.frontend.grammar import Compiler, Matcher, grammar_of

METHOD = (
    "The schemas that `json_schema` takes, and how many of their test instances the grammar then accepts. A valid "
    "instance is refused if, for one, its required keys are out of the schema's order."
)
ANY_MACHINE = recording.Hardware("any", "Any machine, as nothing is timed")
END = 256
BYTES = SimpleNamespace(
    controls={"</s>": SimpleNamespace(id=END)}, token_bytes=lambda id: bytes([id]), encode=lambda text: [*text.encode()]
)


def accepts(start: Matcher, instance: object) -> bool:
    text = json.dumps(instance, ensure_ascii=False).encode(errors="replace")
    if start._inner.validate_tokens([*text, END]) <= len(text):
        return False
    if type(start) is Matcher:  # the grammar is all there is to it
        return True
    matcher = start.copy()
    for byte in text:
        matcher.consume(byte)
    try:
        return bool(matcher.mask()[END // 32] & 1)
    except TenonError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--verbose", action="store_true", help="name each refusal and each instance that is misjudged")
    recording.add_flag(parser)
    arguments = parser.parse_args()
    compiler, counts = Compiler(BYTES, END + 1, [END]), defaultdict(Counter)
    for path in sorted(path for folder in arguments.folders for path in folder.glob("*.json")):
        content = json.loads(path.read_bytes())
        case = content if {"schema", "tests"} <= content.keys() or {"schema", "meta"} <= content.keys() else None
        count = counts[path.name.partition("---")[0] if "---" in path.name else path.parent.name]
        count["schemas"] += 1
        try:
            matcher = compiler.compile(
                grammar_of("json_schema", case["schema"] if case else content).lark, "json_schema"
            )
        except TenonError as error:
            if arguments.verbose:
                print("refused", path.name, error)
            continue
        count["taken"] += 1
        for index, test in enumerate(case.get("tests", []) if case else []):
            kind, accepted = "valid" if test["valid"] else "invalid", accepts(matcher, test["data"])
            count.update({kind: 1, f"{kind} accepted": accepted})
            if arguments.verbose and accepted != test["valid"]:
                print("misjudged", kind, path.name, index)
    if not counts:
        parser.error("those folders hold no JSON files")
    table = recording.Recorder("schemas", METHOD, arguments.record)
    for name, count in [*counts.items(), ("all", sum(counts.values(), Counter()))]:
        figures = {"taken": f"{count['taken']:,} of {count['schemas']:,} ({count['taken'] / count['schemas']:.1%})"}
        for kind in "valid", "invalid":
            figures[f"{kind} accepted"] = f"{count[f'{kind} accepted']:,} of {count[kind]:,}"
        table.add(name, ANY_MACHINE, figures)
    print(table)


if __name__ == "__main__":
    main()
