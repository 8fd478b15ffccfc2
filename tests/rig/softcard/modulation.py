"""Stand-ins for the four Triton kernels with which vLLM-Omni modulates MiniMax H3's tokens.

Like them, these compute in float32 and write into the outputs that they are given. They work on a few rows at a time,
since the real kernels hold no temporaries.
"""

import types

import torch
from vllm_omni.diffusion.layers import indexed_modulation as upstream

ROWS = 512


def scale_shift(rows, output, x, shift, scale, indices, *sizes):
    output[rows] = modulated(x[rows].float(), shift, scale, indices[rows])


def gate(rows, output, x, gates, other, indices, *sizes):
    output[rows] = x[rows].float() + gates.index_select(0, indices[rows]).float() * other[rows].float()


def norm_scale_shift(rows, output, x, weight, shift, scale, indices, width, eps, *strides):
    values = x[rows].float()
    normed = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight.float()
    output[rows] = modulated(normed, shift, scale, indices[rows])


def gate_norm_scale_shift(rows, summed, output, residual, gates, branch, weight, shift, scale, indices, *sizes):
    gate(rows, summed, residual, gates, branch, indices)
    norm_scale_shift(rows, output, summed, weight, shift, scale, indices, *sizes)


def modulated(values, shift, scale, indices):
    return values * (1 + scale.index_select(0, indices).float()) + shift.index_select(0, indices).float()


def launch(kernel, rows, device_type, *arguments, **tuning):
    stand_in = {
        id(upstream._indexed_scale_shift_kernel): scale_shift,
        id(upstream._indexed_gate_kernel): gate,
        id(upstream._rms_norm_indexed_scale_shift_kernel): norm_scale_shift,
        id(upstream._indexed_gate_rms_norm_scale_shift_kernel): gate_norm_scale_shift,
    }[id(kernel)]
    for start in range(0, rows, ROWS):
        stand_in(slice(start, start + ROWS), *arguments)


upstream._launch_row_chunks = launch
upstream.triton = types.SimpleNamespace(next_power_of_2=lambda size: 1 << (size - 1).bit_length())
