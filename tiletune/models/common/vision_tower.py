"""The base of families whose checkpoints have a `vision_tower` and a `language_model`.

transformers loads their files under other keys than they are stored with.
"""

from checkpoint.keys import KeyTable, renamed
from tiletune.models.common.inline import InlineFamily
from tiletune.models.family import Spec

# The prefixes in the released files.
TOWER, LANGUAGE_MODEL = "vision_tower.vision_model", "language_model.model"
_IN_MODULES: KeyTable = {
    TOWER: "model.vision_tower",
    LANGUAGE_MODEL: "model.language_model",
    "multi_modal_projector": "model.multi_modal_projector",
    "language_model.lm_head": "lm_head",
}


class VisionTowerFamily(InlineFamily[Spec]):
    def module_key(self, name: str) -> str:
        return renamed(self.file_key(name), _IN_MODULES)

    def known_keys(self, name: str) -> tuple[str, ...]:
        """transformers 5 dropped the `vision_model` level, so files come with and without it."""
        file, module = super().known_keys(name)
        return file, module, file.replace(TOWER, "vision_tower"), self.adapter_keys(module)[1]

    def adapter_keys(self, key: str) -> tuple[str, ...]:
        """Both spellings, because PEFT silently skips adapters whose keys it does not know."""
        return key, key.replace("vision_tower", TOWER)

    def peft_module(self, name: str) -> str:
        return super().peft_module(name).removeprefix("model.vision_tower.")
