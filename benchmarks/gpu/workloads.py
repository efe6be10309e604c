"""What is trained, for how many steps, and at which settings the peers train it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

BATCH_SIZE = 16


class StepConfig(NamedTuple):
    """A peer's speed settings. tiletune is given none."""

    micro_batch_size: int
    checkpointing: bool

    def __str__(self) -> str:
        suffix = ", activation checkpointing" if self.checkpointing else ""
        return f"micro-batch {self.micro_batch_size}{suffix}"


class Steps(NamedTuple):
    warmup: int
    timed: int

    @property
    def total(self) -> int:
        return self.warmup + self.timed


class Case(NamedTuple):
    """One line of the table."""

    title: str
    peer_settings: tuple[StepConfig, ...]  # fastest first: a peer runs the first that fits
    free_gib: float | None = None  # all that tiletune has of the GPU's memory


@dataclass(frozen=True)
class Workload:
    config: str
    model: Literal["llama", "smolvlm", "smolvlm-256px", "gemma3", "qwen3-vl"]
    dataset: Literal["pages", "crops"]
    cases: tuple[Case, ...]
    steps: Steps  # tiletune's warm-up must see each padded shape twice, to capture its CUDA graph
    peer_steps: Steps  # fewer, since theirs are slower and take most of the benchmark's time
    keys: tuple[str, ...] = ()  # for tiletune, where its config gives it other work than the peers
    load_in_4bit: bool = False
    unsloth_leads: bool = True  # by a third or more on an H100, where both peers were measured

    def with_timed_steps(self, timed: int) -> Self:
        """The warm-up is cut to as many."""
        steps = Steps(min(self.steps.warmup, timed), timed)
        peer_steps = Steps(min(self.peer_steps.warmup, timed), timed)
        return replace(self, steps=steps, peer_steps=peer_steps)

    @property
    def train_steps(self) -> int:
        """tiletune's last step is not timed: it loads no next batch, and may be logged sooner."""
        return self.steps.total + 1


_FASTEST_11B = (StepConfig(2, False), StepConfig(4, True))
WORKLOADS = {
    "11b-lora": Workload(
        config="11b_lora",
        model="llama",
        dataset="pages",
        cases=(Case("11B LoRA, pages", _FASTEST_11B),),
        steps=Steps(2, 3),
        peer_steps=Steps(1, 2),
    ),
    "11b-qlora": Workload(
        config="11b_qlora",
        model="llama",
        dataset="pages",
        cases=(
            Case("11B QLoRA, pages", _FASTEST_11B),
            Case("11B QLoRA, pages, 11.5 GiB free", (StepConfig(1, True),), free_gib=11.5),
        ),
        steps=Steps(2, 2),
        peer_steps=Steps(1, 2),
        load_in_4bit=True,
    ),
    "smolvlm-256px": Workload(
        config="smolvlm_lora",
        model="smolvlm-256px",
        dataset="crops",
        cases=(Case("SmolVLM at 256 px, crops", (StepConfig(16, False), StepConfig(4, False))),),
        steps=Steps(40, 120),
        peer_steps=Steps(8, 24),
    ),
    "smolvlm": Workload(
        config="smolvlm_lora",
        model="smolvlm",
        dataset="pages",
        cases=(Case("SmolVLM as released, pages", (StepConfig(8, False), StepConfig(2, False))),),
        steps=Steps(12, 12),
        peer_steps=Steps(4, 6),
        unsloth_leads=False,
    ),
    "gemma3-4b-lora": Workload(
        config="gemma3_4b_lora",
        model="gemma3",
        dataset="pages",
        cases=(
            Case(
                "Gemma 3 4B LoRA, pages",
                (StepConfig(8, False), StepConfig(4, False), StepConfig(4, True)),
            ),
        ),
        steps=Steps(6, 6),
        peer_steps=Steps(3, 4),
        unsloth_leads=False,
    ),
    "qwen3-vl-8b-lora": Workload(
        config="qwen3_vl_8b_lora",
        model="qwen3-vl",
        dataset="pages",
        # One page keeps a GPU busy, and a larger micro-batch would pad 2,000 tokens to 3,800.
        cases=(Case("Qwen3-VL 8B LoRA, pages", (StepConfig(1, False), StepConfig(1, True))),),
        steps=Steps(3, 3),
        peer_steps=Steps(2, 3),
        keys=("model.max_pixels=null",),  # the checkpoint's own limit, which the peers use
        unsloth_leads=False,
    ),
}


class Prediction(NamedTuple):
    """A run of benchmarks.inference."""

    title: str
    model: str
    images: str
    rows: int
    peer_batch_sizes: tuple[int, ...]


PREDICTIONS = {
    "predict-smolvlm-256px": Prediction(
        "SmolVLM at 256 px, crops", "smolvlm-256px", "crops", 2048, (256, 512)
    ),
    "predict-11b": Prediction("11B, pages", "llama", "pages", 96, (16, 32)),
}
