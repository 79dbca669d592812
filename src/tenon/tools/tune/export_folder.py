"""The folder that `--export` writes and `--try` reads: the hottest kernels' files, and what an editor has to know."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenon.backends.tuned import sources
from tenon.backends.tuned.keys import BUCKETS, Choice, KernelKey
from tenon.config import EngineConfig
from tenon.errors import TenonError
from tenon.tools.tune import profile_text
from tenon.tools.tune.benchmarker import Benchmarker
from tenon.tools.tune.evaluator import Evaluator

# The settings that shape the kernels. Plugins are left out: only the command line may name Python to run.
RECORDED_SETTINGS = {
    "model": str,
    "revision": str,
    "device": str,
    "quant": str,
    "threads": int,
    "kv_dtype": str,
    "fp8_activations": bool,
    "draft": str,
    "draft_tokens": int,
    "draft_quant": str,
}
VERSION = 1
HOT_SHARE, MAX_KERNELS = 0.05, 8  # of some step's time
MAX_FILE_BYTES = 1 << 20

# It names neither the model nor anything in its files, as people paste it into an agent's prompt.
INSTRUCTIONS = """\
# Make these kernels faster

They take most of one language model's time on this machine ({hardware}).

1. Read `profile.txt`. A kernel that is near its ceiling has little to give. `ledger.jsonl` has the verdicts so far.
2. Edit files in `kernels/`, with one idea at a time. A change reaches every kernel below that includes the file.
3. Run `tenon tune --try .` here, unless `tenon tune --agent` started you: then just exit, and it will.

The verdict says whether the edit builds, whether the model's logits are right on fresh inputs, and how much faster each
kernel and each whole step is. An edit is adopted for those kernels and steps (decode: 1 row; batch: 2 to 32; prefill:
more) that it surely speeds up. Under `--agent`, an edit that is not adopted moves to `attempts/`, and is taken back.

## The contract

{contract}

`constants/` has what the compiler is given for each kernel. Its sizes are constants that you can rely on. That folder
and `headers/` are for reading: changes to them, and new files, are ignored.

| Kernel | Share of a step: {buckets} | Constants | Files |
|---|---|---|---|
{kernels}
"""


@dataclass(frozen=True)
class ExportFolder:
    folder: Path

    def require_empty(self) -> None:
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise TenonError(f"{self.folder} is in use, and an export would write over it. Name a new folder.")

    def export(self, evaluator: Evaluator, config: EngineConfig) -> list[KernelKey]:
        survey = evaluator.survey
        shares = {bucket: profile.shares() for bucket, profile in evaluator.profiles.items()}
        heat = {
            kernel_key: max(x.get(kernel_key, 0) for x in shares.values())
            for one in shares.values()
            for kernel_key in one
        }
        hottest = sorted(
            (kernel_key for kernel_key in heat if kernel_key.files), key=lambda kernel_key: -heat[kernel_key]
        )[:MAX_KERNELS]
        kernel_keys = [
            kernel_key for kernel_key in hottest if heat[kernel_key] >= HOT_SHARE or kernel_key is hottest[0]
        ]
        rows = []
        for number, kernel_key in enumerate(kernel_keys, 1):
            stubs: dict[str, list[str]] = {}
            for bucket, texts in evaluator.worker.call(None, Benchmarker.stubs, kernel_key).items():
                for text in texts:
                    stubs.setdefault(text, []).append(bucket)
                    for name in set(sources.included(survey.folder, text)) - set(kernel_key.files):
                        self._write(f"headers/{name}", sources.shipped(survey.folder, name))
            name = f"constants/{number}-{kernel_key.family}.txt"
            self._write(name, "\n".join(f"// For {', '.join(buckets)}:\n{text}" for text, buckets in stubs.items()))
            its_shares = ", ".join(f"{shares[bucket].get(kernel_key, 0):.0%}" for bucket in BUCKETS)
            rows.append(f"| {kernel_key.title} | {its_shares} | `{name}` | {', '.join(kernel_key.files)} |")

        files = {name: sources.shipped(survey.folder, name) for kernel_key in kernel_keys for name in kernel_key.files}
        for kernel_key in reversed(kernel_keys):  # the hottest prevails
            for bucket in BUCKETS:
                files |= survey.selection.get((kernel_key, bucket), Choice()).files
        self.put(files)
        ceilings = evaluator.worker.call(None, Benchmarker.ceilings)
        self._write(
            "profile.txt", profile_text.report([[profile] for profile in evaluator.profiles.values()], ceilings)
        )
        fields = {"hardware": survey.hardware, "contract": survey.contract, "buckets": ", ".join(BUCKETS)}
        self._write("README.md", INSTRUCTIONS.format(**fields, kernels="\n".join(rows)))
        if Path(config.model).exists():
            config = dataclasses.replace(config, model=str(Path(config.model).absolute()))
        if config.draft not in (None, "auto", "own", "mtp", "ngram") and Path(config.draft or "").exists():
            config = dataclasses.replace(config, draft=str(Path(config.draft or "").absolute()))
        recorded = {name: getattr(config, name) for name in RECORDED_SETTINGS}
        manifest = {"version": VERSION, "subject": recorded, "kernels": list(map(_name, kernel_keys))}
        self._write("export.json", json.dumps(manifest, indent=2) + "\n")
        return kernel_keys

    def config(self) -> EngineConfig:
        settings = self._manifest()["subject"]
        if not (isinstance(settings, dict) and settings.keys() == RECORDED_SETTINGS.keys() and settings["model"]):
            raise self._not_an_export()
        if not all(value is None or type(value) is RECORDED_SETTINGS[name] for name, value in settings.items()):
            raise self._not_an_export()
        return EngineConfig(**settings)

    def kernel_keys(self, evaluator: Evaluator) -> list[KernelKey]:
        """The exported kernels, as the loaded model has them."""
        present = [kernel_key for profile in evaluator.profiles.values() for kernel_key in profile.shares()]
        found = [
            next((kernel_key for kernel_key in present if _name(kernel_key) == name), None)
            for name in self._manifest()["kernels"]
        ]
        if not found or None in found:
            raise TenonError(
                f"{self.folder} holds other kernels than this model has now: the model, its flags, the placement of "
                "its weights or Tenon has changed. Export to a new folder, and carry your edits over."
            )
        return [kernel_key for kernel_key in found if kernel_key]

    def files(self, kernel_keys: list[KernelKey]) -> dict[str, str]:
        return {name: self._read(f"kernels/{name}") for kernel_key in kernel_keys for name in kernel_key.files}

    def put(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            self._write(f"kernels/{name}", text)

    def set_aside(self, number: int) -> None:
        try:
            shutil.copytree(self.folder / "kernels", self.folder / f"attempts/{number}", dirs_exist_ok=True)
        except OSError as error:
            raise TenonError(f"Cannot copy {self.folder / 'kernels'}: {error}. Check the folder.") from None

    def record(self, verdict: dict[str, Any]) -> dict[str, Any]:
        """Appends a verdict to the ledger, and returns it with its number there."""
        path = self.folder / "ledger.jsonl"
        try:
            with open(path, "a+b") as ledger:
                ledger.seek(0)
                verdict = {"version": VERSION, "attempt": sum(1 for _ in ledger) + 1, **verdict}
                ledger.write(json.dumps(verdict).encode() + b"\n")
        except OSError as error:
            raise TenonError(f"Cannot write {path}: {error.strerror}. Check its permissions.") from None
        return verdict

    def _manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._read("export.json"))
        except (ValueError, RecursionError, TenonError):
            raise self._not_an_export() from None
        if not isinstance(manifest, dict) or manifest.get("version") != VERSION:
            raise self._not_an_export()
        if "subject" not in manifest or not isinstance(manifest.get("kernels"), list):
            raise self._not_an_export()
        return manifest

    def _not_an_export(self) -> TenonError:
        return TenonError(f"{self.folder} has no export that this Tenon can read. Run `tenon tune MODEL --export DIR`.")

    def _read(self, name: str) -> str:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise TenonError(f"{path} is missing, or is over {MAX_FILE_BYTES} bytes. Put it back, or export again.")
        try:
            return path.read_text("utf-8", errors="replace")
        except OSError as error:
            raise TenonError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        except OSError as error:
            raise TenonError(f"Cannot write {path}: {error.strerror}. Name another folder.") from None


def _name(kernel_key: KernelKey) -> dict[str, str]:
    return {
        "family": kernel_key.family,
        "shape": kernel_key.shape,
        "constants": kernel_key.constants,
        "source": kernel_key.source,
    }
