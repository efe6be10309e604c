"""The tensor-parallel plan: heads, MLP channels and the vocabulary are split over ranks."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tiletune.model.decoder import CrossLayer
from tiletune.model.lora import LoraLinear
from tiletune.model.mllama import Mllama

Plan = dict[str, ParallelStyle]

_COLUMNS = ("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.w1", "mlp.w3")
_ROWS = ("attn.output_proj", "mlp.w2")


def apply_tensor_parallel(model: Mllama, mesh: DeviceMesh) -> None:
    """Between blocks, activations are plain tensors that every rank of the group holds whole."""
    for block in model.blocks():
        parallelize_module(block, mesh, _block_plan(block), src_data_rank=None)
        block.get_submodule("attn").register_forward_pre_hook(_ShareInputs(mesh))
    plan = {
        "decoder.tok_embeddings": RowwiseParallel(input_layouts=Replicate()),
        # The image states stay a DTensor, so that the cross layers' partial gradients are added
        # up locally and reduced once, not once per layer.
        **_columns(model, "projector", output_layouts=Replicate(), use_local_output=False),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None)
    head = model.decoder.output
    whole = DTensor.from_local(head.weight.detach(), mesh, [Replicate()], run_check=False)
    head.weight = nn.Parameter(whole.redistribute(placements=[Shard(0)]), head.weight.requires_grad)


def _block_plan(block: nn.Module) -> Plan:
    present = dict(block.named_modules())
    plan: Plan = {"mlp": _replicated_input(use_local_output=False)}
    for name in _COLUMNS:
        if name in present:
            plan |= _columns(block, name)
    for name in _ROWS:
        plan |= _rows(block, name)
    if isinstance(block, CrossLayer):
        # These see only this rank's heads, [rows, heads, head_width], so their gradient is partial.
        for name in ("attn.q_norm", "attn.k_norm"):
            plan[name] = SequenceParallel(sequence_dim=1, use_local_output=True)
    return plan


def _columns(
    parent: nn.Module,
    name: str,
    output_layouts: Replicate | None = None,
    use_local_output: bool = True,
) -> Plan:
    style = ColwiseParallel(output_layouts=output_layouts, use_local_output=use_local_output)
    if not isinstance(parent.get_submodule(name), LoraLinear):
        return {name: style}
    return {
        f"{name}.base": style,
        f"{name}.dropout": _replicated_input(use_local_output=True),
        f"{name}.lora_b": style,
    }


def _rows(parent: nn.Module, name: str) -> Plan:
    if not isinstance(parent.get_submodule(name), LoraLinear):
        return {name: RowwiseParallel()}
    return {f"{name}.base": RowwiseParallel(), f"{name}.lora_a": RowwiseParallel()}


def _replicated_input(*, use_local_output: bool) -> ParallelStyle:
    return PrepareModuleInput(
        input_layouts=Replicate(),
        desired_input_layouts=Replicate(),
        use_local_output=use_local_output,
    )


class _ShareInputs:
    """Gives q, k and v one DTensor, so that backward has one all-reduce in place of three.

    PrepareModuleInput would wrap self-attention's two arguments apart, and pay for two.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def __call__(self, _: nn.Module, inputs: tuple[DTensor, ...]) -> tuple[DTensor, ...]:
        x, y = inputs
        shared = DTensor.from_local(x, self.mesh, [Replicate()], run_check=False)
        return shared, shared if y is x else y
