"""The keys of a run. docs/configuration.md explains each."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import ge
from typing import Any, get_args

from omegaconf import MISSING

from checkpoint.spec import Numerics, ResizeRule
from tiletune.config.data import DataConfig
from tiletune.errors import UserError

PARTS = ("encoder", "fusion", "decoder")
# As transformers and PEFT name them.
LORA_TARGETS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("fc1", "fc2", "multi_modal_projector"),
)


@dataclass
class CheckpointConfig:
    path: str = MISSING
    every: int = 200
    keep: int = 3
    save_prompts: bool = True


@dataclass
class ModelConfig:
    tile_size: int | None = None
    max_tiles: int | None = None
    resize: str | None = None
    numerics: str | None = None
    quantize: str | None = None


@dataclass
class MeshConfig:
    tp: int = 1
    replicate: int = 1
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    timeout: float = 900.0


@dataclass
class TrainConfig:
    steps: int | None = None
    epochs: int = 1
    batch_size: int = 16
    micro_batch_size: int | str = "auto"
    trainable: list[str] = field(default_factory=lambda: ["encoder", "fusion"])
    precision: str | None = None
    activation_checkpointing: bool | str = "auto"
    cuda_graphs: bool = True
    compile: bool = False
    deterministic: bool = False
    seed: int = 0
    max_skipped_steps: int = 5
    objective: str = "sft"


@dataclass
class DpoConfig:
    beta: float = 0.1
    sft_weight: float = 0.0


@dataclass
class OptimizerConfig:
    lr: float = MISSING  # until `default_lr` fills it in
    encoder_lr: float | None = None
    fusion_lr: float | None = None
    decoder_lr: float | None = None
    table_lr: float | None = None
    warmup: float = 0.05
    schedule: str = "cosine"
    final_lr_fraction: float = 0.1
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


@dataclass
class LoraConfig:
    rank: int = 0
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] = field(default_factory=lambda: list(LORA_TARGETS))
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
    fraction: float = 0.0
    by: str = "image"
    every: int = 100
    metric: str = "loss"
    keep_best: bool | None = None
    patience: int | None = None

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

    # The keys that have their defaults because nothing set them. Unannotated, so it is not a key.
    defaulted = frozenset[str]()
    # Set for a stored run, by training/resuming/version_1.py.
    is_version_1 = False


def default_lr(objective: str, is_lora: bool) -> float:
    """The usual rates. DPO's are TRL's."""
    if objective == "dpo":
        return 1e-5 if is_lora else 1e-6
    return 1e-4 if is_lora else 2e-5


_POSITIVE = (
    *("checkpoint.keep", "model.tile_size", "model.max_tiles", "mesh.tp", "mesh.replicate"),
    *("mesh.timeout", "train.epochs", "train.batch_size"),
    *("train.max_skipped_steps", "optimizer.eps", "optimizer.max_grad_norm", "lora.alpha"),
    *("validation.every", "validation.patience", "dpo.beta"),
)
_NOT_NEGATIVE = (
    *("checkpoint.every", "train.steps", "train.seed", "optimizer.lr", "optimizer.weight_decay"),
    *(f"optimizer.{part}_lr" for part in (*PARTS, "table")),
    *("lora.rank", "dpo.sft_weight"),
)
# Far above any use. Beyond them, a typo would take hours or all memory to fail.
_LIMITS = {
    "train.batch_size": 2**16,
    "train.steps": 10**9,
    "train.epochs": 10**6,
    "train.seed": 2**63 - 1,
    "lora.rank": 4096,
}
_MOST_WORKERS = 256
_FRACTIONS = ("optimizer.warmup", "optimizer.final_lr_fraction")
_BELOW_ONE = ("optimizer.betas", "lora.dropout", "validation.fraction")
_CHOICES: dict[str, Collection[object]] = {
    "model.resize": get_args(ResizeRule),
    "model.numerics": get_args(Numerics),
    "model.quantize": ("nf4", "none"),
    "train.trainable": PARTS,
    "train.precision": ("fp32", "bf16", "fp16"),
    "train.activation_checkpointing": (
        "auto",
        "none",
        "selective",
        "keep_attention",
        "full",
        True,
        False,
    ),
    "optimizer.schedule": ("cosine", "linear", "constant"),
    "lora.targets": LORA_TARGETS,
    "validation.by": ("row", "image"),
    "validation.metric": ("loss", "exact_match", "anls", "accuracy"),
    "train.objective": ("sft", "dpo"),
}


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted keys."""

    def pairs(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in node.items():
            if isinstance(value, Mapping):
                yield from pairs(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return {key: value for key, value in pairs(config, "") if key != "output_dir"}


def check_values(config: Config) -> None:
    """Refuse values that have the right type and still make no sense."""
    rules: list[tuple[Collection[str], Callable[[Any], bool], str]] = [
        (_POSITIVE, lambda value: 0 < value < math.inf, "a number above 0"),
        (_NOT_NEGATIVE, lambda value: 0 <= value < math.inf, "0 or more"),
        (_FRACTIONS, lambda value: 0 <= value <= 1, "a fraction from 0 to 1"),
        (_BELOW_ONE, lambda value: 0 <= value < 1, "at least 0 and below 1"),
        *(((key,), partial(ge, most), f"at most {most:,}") for key, most in _LIMITS.items()),
        *(
            ((key,), choices.__contains__, "one of: " + ", ".join(map(str, choices)).lower())
            for key, choices in _CHOICES.items()
        ),
    ]
    for keys, accepts, wanted in rules:
        for key in keys:
            section, name = key.split(".")
            setting = getattr(getattr(config, section), name)
            if setting == []:
                raise UserError(f"{key} is empty. Give {wanted}.")
            for value in setting if isinstance(setting, list) else [setting]:
                if value is not None and not accepts(value):
                    raise UserError(f"{key} cannot be {value}. Give {wanted}.")
    train, data = config.train, config.data
    train.micro_batch_size = _count_or_auto("train.micro_batch_size", train.micro_batch_size, 1)
    data.workers = _count_or_auto("data.workers", data.workers, 0, _MOST_WORKERS)
    _check_combinations(config)
    config.data.validate()


def _count_or_auto(key: str, value: object, least: int, most: float = math.inf) -> int | str:
    text = str(value)  # a number from ${oc.env:...} arrives as text
    if text == "auto":
        return text
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{key} cannot be {text}. Give auto, or a number of {least} or more.")
    if int(text) > most:
        raise UserError(f"{key} cannot be {text}. Give at most {most:,}.")
    return int(text)


def _check_combinations(config: Config) -> None:
    validation = config.validation
    if len(config.optimizer.betas) != 2:
        raise UserError("optimizer.betas takes two numbers, such as [0.9,0.999].")
    if validation.path and validation.fraction:
        raise UserError("Give validation.path or validation.fraction, not both.")
    validates = validation.path or validation.fraction or validation.split
    if validation.metric != "loss" and not validates:
        raise UserError("validation.metric needs validation.path or validation.fraction. Set one.")
    if (validation.keep_best or validation.patience) and not validates:
        raise UserError(
            "validation.keep_best and validation.patience need validation data. "
            "Set validation.path or validation.fraction."
        )
    if config.train.compile and config.train.activation_checkpointing == "keep_attention":
        raise UserError(
            "train.activation_checkpointing=keep_attention watches each op, and train.compile "
            "hides them. Use full or selective, or leave compilation off."
        )
    if config.train.objective != "dpo":
        if config.dpo != DpoConfig():
            raise UserError(
                "A dpo key is set, but train.objective is sft. Set train.objective=dpo."
            )
        if validation.metric == "accuracy":
            raise UserError(
                "validation.metric=accuracy is that of preference pairs. Use exact_match, or set "
                "train.objective=dpo."
            )
    if not config.lora.is_on and config.lora != LoraConfig():
        raise UserError("A lora key is set, but lora.rank is 0. Set lora.rank, such as 16.")
