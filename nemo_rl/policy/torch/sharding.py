"""Tensors whose rows FSDP has split among the ranks. A plain tensor counts as one that a single rank holds."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor. All ranks must do so together."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    on_device = tensor.to(tensor.device_mesh.device_type)  # An offloaded optimizer's state is on the host.
    assert isinstance(on_device, DTensor)
    return on_device.full_tensor()


def own_rows(tensor: Tensor) -> slice:
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    first = math.ceil(tensor.shape[0] / mesh.size()) * mesh.get_local_rank()
    return slice(first, first + len(local(tensor)))


def own_span(tensor: Tensor) -> range:
    """Return the part of the flattened tensor that this rank holds."""
    start = own_rows(tensor).start * math.prod(tensor.shape[1:]) if tensor.ndim else 0
    return range(start, start + local(tensor).numel())


def set_from_whole(tensor: Tensor, value: Tensor) -> None:
    local(tensor).copy_(value[own_rows(tensor)] if tensor.ndim else value)


def with_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return a tensor that is sharded like `tensor`, and of which this rank holds `rows`."""
    if not isinstance(tensor, DTensor):
        return rows
    return DTensor.from_local(rows, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def allocate(module: nn.Module, device: str) -> None:
    """Give zeroed memory to this rank's part of each tensor that has none. `to_empty` would untie the tied ones."""
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_meta:
            zeros = torch.empty_like(tensor, device=device).zero_()
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(zeros, tensor.requires_grad) if is_parameter else zeros)
    module.to(device)  # FSDP takes note of the new tensors in this call.
