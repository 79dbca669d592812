"""Runs the files that `plugins=` names. What they define serves that one LLM, and changes nothing in the package."""

import os
import runpy
from dataclasses import dataclass
from typing import Any

from tenon.chat.dialects.custom import Dialect
from tenon.errors import TenonError
from tenon.models.family import Family
from tenon.options import is_list
from tenon.user_code import blamed_on


@dataclass(frozen=True)
class Plugins:
    files: list[str]
    families: list[Family]
    dialect: Dialect | None


def load_plugins(given: Any) -> Plugins:
    files, families, dialects = [], [], []
    for path in [] if given is None else given if is_list(given) else [given]:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            raise TenonError(f"There is no plugin file {str(path)!r:.200}. Give the path of a Python file.")
        files.append(os.path.abspath(path))
        with blamed_on(f"The plugin {path}"):
            names = runpy.run_path(files[-1], run_name="tenon_plugin")
        own = {name: names[name] for name in ("FAMILY", "DIALECT") if name in names}
        if not own or not all(isinstance(x, Family if name == "FAMILY" else Dialect) for name, x in own.items()):
            raise TenonError(f"The plugin {path} must define FAMILY as a tenon.plugin.Family, or DIALECT as a Dialect.")
        families += [own["FAMILY"]] if "FAMILY" in own else []
        dialects += [own["DIALECT"]] if "DIALECT" in own else []
    if len(dialects) > 1:
        raise TenonError("Several plugins define a DIALECT, but a model speaks one. Leave the others out.")
    return Plugins(files, families, dialects[0] if dialects else None)
