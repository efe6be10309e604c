"""Prepares an op's inputs for a window handler."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from dtensor_ext._layout import replicating
from dtensor_ext._redistribute import reshard
from dtensor_ext._torch_internals import is_special_partial, meta_of, wrap
from dtensor_ext.windows._torch_internals import in_backward, replicates_implicitly


def reduce_special(tensor: DTensor) -> DTensor:
    """A pending norm or embedding mask becomes invalid once elements move, so reduce it first."""
    if not any(map(is_special_partial, tensor.placements)):
        return tensor
    return reshard(tensor, replicating(tensor.placements))


def on_mesh(tensor: Tensor, mesh: DeviceMesh, op: object) -> DTensor:
    """`tensor` as an operand of `op`. A plain tensor counts as replicated where that is safe."""
    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh:
            raise ValueError(f"{op} cannot combine tensors on {mesh} and {tensor.device_mesh}.")
        return tensor
    # In the backward pass, autograd itself makes plain zeros for the outputs that went unused.
    if not (tensor.numel() <= 1 or in_backward() or replicates_implicitly()):
        raise RuntimeError(
            f"{op} got mixed torch.Tensor and DTensor. Convert the plain tensor, of shape "
            f"{tuple(tensor.shape)}, with DTensor.from_local or distribute_tensor."
        )
    return wrap(tensor, mesh, (Replicate(),) * mesh.ndim, meta_of(tensor))
