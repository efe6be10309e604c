"""Reads, edits and writes a checkpoint's tokenizer, chat template and processor settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from checkpoint.assets.tokenizer_files import derive_tokenizer_json
from checkpoint.errors import CheckpointError
from checkpoint.storage.files import parse_settings, read_file, settings_bytes

TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
# A fine-tuned model's default prompt settings, for which no standard file has a field.
DEFAULTS_FILE = "tiletune_defaults.json"
ASSET_NAMES = (
    "config.json",
    GENERATION_FILE,
    DEFAULTS_FILE,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer.model",
)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NOT_GREEDY = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
# In these files, transformers records the local path that it loaded from.
_FILES_WITH_PATHS = ("config.json", "tokenizer_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Assets:
    origin: Path
    files: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> Self:
        paths = (folder / name for name in ASSET_NAMES)
        return cls(folder, {path.name: read_file(path) for path in paths if path.is_file()})

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, or {} if the checkpoint lacks the file."""
        return parse_settings(self.origin / name, self.files.get(name, b"{}"))

    def tokenizer_json(self) -> str:
        """The file's content, or the same tokenizer derived from Meta's tokenizer.model."""
        if "tokenizer.json" in self.files:
            return self.files["tokenizer.json"].decode()
        if "tokenizer.model" not in self.files:
            raise CheckpointError(
                f"{self.origin} has no tokenizer.json or tokenizer.model. "
                "Copy either there from the model's release."
            )
        try:
            return derive_tokenizer_json(self.files["tokenizer.model"])
        except ValueError as error:
            raise CheckpointError(
                f"{self.origin / 'tokenizer.model'} is not a Llama 3 tokenizer ({error}). "
                "Copy it again from the model's release."
            ) from error

    def chat_template(self) -> str | None:
        """The template that transformers' processor would use."""
        template: str | None = (
            self.settings("chat_template.json").get("chat_template")
            or self.files.get("chat_template.jinja", b"").decode()
            or self.settings("tokenizer_config.json").get("chat_template")
        )
        return template

    def stop_tokens(self) -> list[int]:
        """The ids at which transformers stops generating."""
        stated = self._generation_settings().get("eos_token_id")
        return [stated] if isinstance(stated, int) else stated or []

    def _generation_settings(self) -> dict[str, Any]:
        """generation_config.json, with missing token ids taken from config.json's text_config."""
        text = self.settings("config.json").get("text_config") or {}
        files = (text, self.settings(GENERATION_FILE))
        ids = {key: file[key] for file in files for key in _TOKEN_IDS if file.get(key) is not None}
        return files[-1] | ids

    def image_settings(self) -> dict[str, Any]:
        """The image processor's fields, from the file that transformers gives precedence."""
        nested: dict[str, Any] = self.settings("processor_config.json").get("image_processor", {})
        return nested or self.settings("preprocessor_config.json")

    def image_settings_path(self) -> Path:
        nested = self.settings("processor_config.json").get("image_processor")
        return self.origin / ("processor_config.json" if nested else "preprocessor_config.json")

    def with_settings(self, settings: Mapping[str, dict[str, Any]]) -> Self:
        written = {name: settings_bytes(content) for name, content in settings.items()}
        return replace(self, files={**self.files, **written})

    def with_chat_template(self, template: str) -> Self:
        """Replace the template in every file, as each transformers version prefers another."""
        settings = {"chat_template.json": {"chat_template": template}}
        for name in ("tokenizer_config.json", "processor_config.json"):
            if "chat_template" in (content := self.settings(name)):
                settings[name] = content | {"chat_template": template}
        files = {**self.files, TEMPLATE_FILE: template.encode()}
        return replace(self, files=files).with_settings(settings)

    def with_greedy_decoding(self, stop_tokens: Collection[int]) -> Self:
        """Turn sampling off, and add `stop_tokens` to the existing EOS tokens."""
        stated = self.stop_tokens()
        stops = stated + sorted(set(stop_tokens).difference(stated))
        # _from_model_config would let transformers 4 derive the settings anew.
        dropped = (*_NOT_GREEDY, "_from_model_config")
        kept = {k: v for k, v in self._generation_settings().items() if k not in dropped}
        greedy = kept | {"do_sample": False} | ({"eos_token_id": stops} if stops != stated else {})
        return self.with_settings({GENERATION_FILE: greedy})

    def without_local_paths(self) -> Self:
        def cleaned(settings: dict[str, Any]) -> dict[str, Any]:
            return {
                key: cleaned(value) if isinstance(value, dict) else value
                for key, value in settings.items()
                if not (key.endswith(("name_or_path", "_file")) and str(value)[:1] in "/.~")
            }

        stated = {name: self.settings(name) for name in _FILES_WITH_PATHS}
        return self.with_settings({n: cleaned(s) for n, s in stated.items() if cleaned(s) != s})

    def with_image_settings(self, images: dict[str, Any]) -> Self:
        """Store them only in preprocessor_config.json, which every version of transformers reads.

        A copy in processor_config.json would win in transformers 5, and makes 4.45 to 4.51 raise.
        """
        settings = {"preprocessor_config.json": images}
        processor = self.settings("processor_config.json")
        processor.pop("image_processor", None)
        if processor.keys() - {"processor_class"}:
            settings["processor_config.json"] = processor
        files = {name: file for name, file in self.files.items() if name != "processor_config.json"}
        return replace(self, files=files).with_settings(settings)
