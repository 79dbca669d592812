"""Prints the size of each part of the package, and keeps the core small and free of back ends and torch."""

import ast
import io
import sys
import tokenize
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
CORE_LIMIT = 3000
PURE = "tenon.core", "tenon.models"
FORBIDDEN = "tenon.backends", "torch", "triton"


def code_lines(text: str) -> int:
    """Lines that hold more than white space, comments and docstrings."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    code = [token for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    lines = {line for token in code for line in range(token.start[0], token.end[0] + 1)}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            lines -= set(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return len(lines)


def imports(path: Path) -> Iterator[str]:
    """The dotted names that a file imports, inside its functions too."""
    package = path.relative_to(SOURCE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def modules_run_by(name: str, files: dict[str, Path]) -> list[str]:
    """A name's module and the packages above it. The top one gathers the public API, so it counts only by itself."""
    parts = name.split(".")
    found = [module for end in range(1, len(parts) + 1) if (module := ".".join(parts[:end])) in files]
    return found[1:] or found


def within(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def forbidden_imports(files: dict[str, Path]) -> Iterator[str]:
    chains = {module: module for module in files if within(module, PURE)}
    queue = list(chains)
    for module in queue:
        for name in imports(files[module]):
            if within(name, FORBIDDEN):
                yield f"A forbidden import: {chains[module]} -> {name}"
                continue
            for other in modules_run_by(name, files):
                if other not in chains:
                    chains[other] = f"{chains[module]} -> {other}"
                    queue.append(other)


def main() -> None:
    files, sizes = {}, Counter[str]()
    for path in sorted(SOURCE.glob("tenon/**/*.py")):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = path
        sizes["/".join(parts[:-1])] += code_lines(path.read_text(encoding="utf-8"))
    print("Lines of Python, without blank lines, comments and docstrings:")
    for folder, lines in [*sorted(sizes.items()), ("in all", sizes.total())]:
        print(f"{lines:7,}  {folder}")
    faults = list(forbidden_imports(files))
    core = sum(lines for folder, lines in sizes.items() if f"{folder}/".startswith("tenon/core/"))
    if not 0 < core <= CORE_LIMIT:
        faults.append(f"The core has {core:,} lines, and may have {CORE_LIMIT:,}.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
