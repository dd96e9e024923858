"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from nemo_rl.errors import InputError


def recompute(layer: nn.Module, compiled: bool) -> None:
    """transformers' own switch works only in training mode, which also turns dropout on."""
    # Compiled on the inside, since torch compiles nothing of a checkpoint in which the graph breaks, as at attention.
    forward = torch.compile(layer.forward, dynamic=True) if compiled else layer.forward
    layer.forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)


def marked_layers(model: Any) -> list[nn.Module]:
    """Find the layers of a model of any architecture, by either of the marks that transformers has for them."""
    names = model._no_split_modules or ()
    layers = [
        each for each in model.modules() if isinstance(each, GradientCheckpointingLayer) or type(each).__name__ in names
    ]
    if not layers:
        raise InputError(f"policy.activation_checkpointing: {type(model).__name__} marks no layers; set it to false")
    return layers
