"""The config keys, with their types, defaults and limits. docs/configuration.md explains each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from omegaconf import MISSING

from checkpoint.spec import ImageFit, Numerics, ResizeRule

CAPTION_PROMPT = "Describe this image."
PARTS = ("encoder", "fusion", "decoder")
# As transformers and PEFT name them.
LORA_TARGETS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("fc1", "fc2", "multi_modal_projector"),
)


# Activation checkpointing modes, from the fastest to the leanest. In backward, a layer recomputes
# nothing, its MLP, all but the attention kernel, or everything.
Mode = Literal["none", "selective", "keep_attention", "full"]

# A predicate on a value, and the description of valid values for the error message.
Limit = tuple[Callable[[Any], bool], str]
_POSITIVE: Limit = (lambda value: 0 < value < math.inf), "a number above 0"
_NOT_NEGATIVE: Limit = (lambda value: 0 <= value < math.inf), "0 or more"
_FRACTION: Limit = (lambda value: 0 <= value <= 1), "a fraction from 0 to 1"
_BELOW_ONE: Limit = (lambda value: 0 <= value < 1), "at least 0 and below 1"
_METRICS = ("loss", "exact_match", "anls", "cer", "wer", "accuracy")
_METRIC: Limit = (
    lambda value: value in _METRICS or is_function_name(value),
    f"MODULE:FUNCTION, or one of: {', '.join(_METRICS)}",
)


def is_function_name(text: str) -> bool:
    """Whether it has the form MODULE:FUNCTION."""
    module, _, function = text.partition(":")
    return all(name.isidentifier() for name in f"{module}.{function}".split("."))


def _at_most(most: int) -> Limit:
    """Catches a typo that would take hours to fail. `most` is far above any real use."""
    return (lambda value: value == "auto" or value <= most), f"at most {most:,}"


def _auto_or(least: int) -> Limit:
    wanted = f"auto, or a number of {least} or more"
    return (lambda value: value == "auto" or (type(value) is int and value >= least)), wanted


def _one_of(*choices: str) -> Limit:
    return choices.__contains__, f"one of: {', '.join(choices)}"


def _key(default: Any, *limits: Limit) -> Any:
    """The limits of a list hold for each of its items."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"limits": limits})
    return field(default=default, metadata={"limits": limits})


class RowsInMemory(str):
    """A dataset's path, for rows that were given to the Python API and saved in `file`."""

    file: str


@dataclass
class Columns:
    """The columns to read, where their names are not among the usual ones."""

    messages: str | None = None
    image: str | None = None
    question: str | None = None
    answer: str | None = None
    system: str | None = None
    chosen: str | None = None
    rejected: str | None = None


@dataclass
class SourceConfig:
    """One dataset, and how to read it."""

    path: str = MISSING  # a file, folder, glob or hub id
    split: str | None = None  # of a folder or hub dataset; "train" if it has splits
    subset: str | None = None  # a hub dataset's configuration, or a dataset_info.json entry
    image_root: str | None = None  # relative image paths start here, not beside the data
    encoding: str | None = None  # of text files that are not Unicode, such as cp1252
    columns: Columns = field(default_factory=Columns)
    ignore_columns: list[str] = field(default_factory=list)  # whatever their names suggest
    prompt: str | None = None  # the question of rows that have none
    system: str | None = None  # the system prompt of rows that have none
    caption_prompt: str = CAPTION_PROMPT  # the question for captions, without `prompt`
    weight: float | None = _key(None, _POSITIVE)

    has_version_1_files = False  # unannotated, so it is no key. See migrations/files_v1.py


@dataclass
class DataConfig(SourceConfig):
    mix: list[SourceConfig] = field(default_factory=list)  # further datasets
    shuffle: bool = True
    group_by_image: bool = False
    workers: int | str = _key("auto", _auto_or(0), _at_most(256))
    supervise: str = _key("all", _one_of("all", "last"))
    max_tokens: int = _key(4096, (lambda value: value >= 2, "2 or more"))
    overlong: str = _key("cut", _one_of("cut", "drop"))
    bad_rows: str = _key("stop", _one_of("stop", "skip"))
    allow_urls: bool = False
    pdf_dpi: float | None = _key(None, _POSITIVE, _at_most(2400))
    chat_template: str | None = None  # a jinja file or a template's name, for the checkpoint's
    image_fit: str | None = _key(None, _one_of(*get_args(ImageFit)))

    # These two are unannotated, so they are not keys.
    # Set when `columns` is inherited from a training run, so this dataset may lack them.
    columns_are_optional = False
    # Set for a run of version 1, whose answers may be cut midway or end with no stop token.
    allows_open_endings = False

    def sources(self) -> dict[str, SourceConfig]:
        """Every dataset, by the prefix of its keys."""
        return {"data": self} | {f"data.mix.{i}": source for i, source in enumerate(self.mix)}


@dataclass
class CheckpointConfig:
    path: str = MISSING
    every: int = _key(200, _NOT_NEGATIVE)
    keep: int = _key(3, _POSITIVE)
    save_prompts: bool = True


@dataclass
class ModelConfig:
    tile_size: int | None = _key(None, _POSITIVE)
    max_tiles: int | None = _key(None, _POSITIVE)
    max_pixels: int | None = _key(None, _POSITIVE)
    scale_factor: int | None = _key(None, _POSITIVE)
    resize: str | None = _key(None, _one_of(*get_args(ResizeRule)))
    numerics: str | None = _key(None, _one_of(*get_args(Numerics)))
    quantize: str | None = _key(None, _one_of("nf4", "none"))


@dataclass
class MeshConfig:
    tp: int = _key(1, _POSITIVE)
    replicate: int = _key(1, _POSITIVE)
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    timeout: float = _key(900.0, _POSITIVE)


@dataclass
class TrainConfig:
    steps: int | None = _key(None, _NOT_NEGATIVE, _at_most(10**9))
    epochs: int = _key(1, _POSITIVE, _at_most(10**6))
    batch_size: int = _key(16, _POSITIVE, _at_most(2**16))
    micro_batch_size: int | str = _key("auto", _auto_or(1))
    trainable: list[str] = _key(["encoder", "fusion"], _one_of(*PARTS))
    precision: str | None = _key(None, _one_of("fp32", "bf16", "fp16"))
    activation_checkpointing: str = _key("auto", _one_of("auto", *get_args(Mode)))
    cuda_graphs: bool = True
    compile: bool = False
    deterministic: bool = False
    seed: int = _key(0, _NOT_NEGATIVE, _at_most(2**63 - 1))
    max_skipped_steps: int = _key(5, _POSITIVE)
    objective: str = _key("sft", _one_of("sft", "dpo", "distill"))


@dataclass
class DpoConfig:
    beta: float = _key(0.1, _POSITIVE)
    sft_weight: float = _key(0.0, _NOT_NEGATIVE)


@dataclass
class DistillConfig:
    teacher: str | None = None  # by default the starting model, before its resize


@dataclass
class OptimizerConfig:
    lr: float = _key(MISSING, _NOT_NEGATIVE)  # until `default_lr` fills it in
    encoder_lr: float | None = _key(None, _NOT_NEGATIVE)
    fusion_lr: float | None = _key(None, _NOT_NEGATIVE)
    decoder_lr: float | None = _key(None, _NOT_NEGATIVE)
    table_lr: float | None = _key(None, _NOT_NEGATIVE)
    warmup: float = _key(0.05, _FRACTION)
    schedule: str = _key("cosine", _one_of("cosine", "linear", "constant"))
    final_lr_fraction: float = _key(0.1, _FRACTION)
    betas: list[float] = _key([0.9, 0.999], _BELOW_ONE)
    eps: float = _key(1e-8, _POSITIVE)
    weight_decay: float = _key(0.0, _NOT_NEGATIVE)
    max_grad_norm: float | None = _key(1.0, _POSITIVE)


@dataclass
class LoraConfig:
    rank: int = _key(0, _NOT_NEGATIVE, _at_most(4096))
    alpha: float | None = _key(None, _POSITIVE)
    dropout: float = _key(0.0, _BELOW_ONE)
    targets: list[str] = _key(list(LORA_TARGETS), _one_of(*LORA_TARGETS))
    train_tables: bool | None = None
    adapter: str | None = None
    merge: bool = True

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter)


@dataclass
class ValidationConfig:
    path: str | None = None
    split: str | None = None
    fraction: float = _key(0.0, _BELOW_ONE)
    by: str = _key("image", (bool, "image, row or the name of a column"))
    every: int = _key(100, _POSITIVE)
    metric: str = _key("loss", _METRIC)
    keep_best: bool | None = None
    patience: int | None = _key(None, _POSITIVE)

    @property
    def column(self) -> str | None:
        """The column that `by` names, if it names one."""
        return None if self.by in ("image", "row") else self.by

    @property
    def keeps_best(self) -> bool:
        return self.patience is not None if self.keep_best is None else self.keep_best


@dataclass
class LogConfig:
    tensorboard: bool = False
    wandb: bool = False


@dataclass
class Config:
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    log: LogConfig = field(default_factory=LogConfig)
    output_dir: str = MISSING
    dpo: DpoConfig = field(default_factory=DpoConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)

    # The keys that have their defaults because nothing set them. Unannotated, so it is not a key.
    defaulted = frozenset[str]()
    # Set for a stored run, by migrations/run_v1.py.
    is_version_1 = False


def default_lr(objective: str, is_lora: bool) -> float:
    """The usual rates. DPO's are TRL's."""
    if objective == "dpo":
        return 1e-5 if is_lora else 1e-6
    return 1e-4 if is_lora else 2e-5


def flattened(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dict with dotted keys, without output_dir."""
    flat = dict[str, Any]()
    for name, value in node.items():
        is_section = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return {key: value for key, value in flat.items() if key != "output_dir"}
