"""The file beside Meta and torchtune weights that states what those formats cannot."""

from pathlib import Path

from checkpoint.errors import CheckpointError
from checkpoint.files import interpreting, read_settings, settings_bytes
from checkpoint.spec import ModelSpec

SIDECAR = "tiletune.json"
_VERSION = 1


def write_sidecar(folder: Path, spec: ModelSpec) -> None:
    (folder / SIDECAR).write_bytes(settings_bytes({"version": _VERSION, "spec": spec.to_json()}))


def read_sidecar(folder: Path) -> ModelSpec | None:
    path = folder / SIDECAR
    if not path.exists():
        return None
    content = read_settings(path)
    if content.get("version") != _VERSION:
        raise CheckpointError(
            f"{path} has version {content.get('version')}, and this tiletune reads {_VERSION}. "
            "Upgrade tiletune."
        )
    with interpreting(path):
        spec = ModelSpec.from_json(content["spec"])
        spec.check()
    return spec
