"""Triton kernels for Hopper GPUs, of which `draw` suits others too. They know tensors, and nothing of vLLM or Megatron.

Triton comes only with torch's CUDA builds, so code that also runs elsewhere imports these modules late.
"""

HOPPER = 9  # the major number of its compute capability
HEAD_WIDTHS = (16, 32, 64, 128)  # that the attention kernels take
