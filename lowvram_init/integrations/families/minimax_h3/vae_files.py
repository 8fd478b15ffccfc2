"""The two VAEs from the release's files and from ComfyUI's, for diffusers' classes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor
from lowvram_init.integrations.families.minimax_h3.row_order import thirds
from lowvram_init.integrations.families.renames import renamed
from lowvram_init.model.checkpoints import read_whole
from lowvram_init.quant.formats.cast import Cast

_NAMES = (
    (r"^(vae|first_stage_model)\.", ""), (r"^encoder\.down\.", "encoder.down_blocks."), (r"\.block\.", ".resnets."),
    (r"\.downsample\.", ".downsamplers.0."), (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"^decoder\.x_embedder\.", "decoder.proj_in."), (r"\.to_out\.(weight|bias)$", r".to_out.0.\1"),
    (r"\.ff\.w1\.", ".ff.net.0.proj."), (r"\.ff\.w2\.", ".ff.net.2."),
)  # fmt: skip
_ONLY_IN_TRAINING = "decoder.mask_token"
_PUBLISHED_HEAD = 64


def read_video_vae(tensors: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Every file has q, k and v together within each head, and the gate before the value."""
    head = config.get("decoder_attention_head_dim", _PUBLISHED_HEAD)
    read: Checkpoint = {}
    for name, stored in tensors.items():
        own = renamed(name, _NAMES)
        tensor, height = _in_its_own_dtype(stored.renamed(own)), stored.shape[0] if stored.shape else 1
        if ".attn.to_qkv." in name and height % (3 * head) == 0:
            for part, runs in zip("qkv", thirds(tensor, head), strict=True):
                third = own.replace("to_qkv", f"to_{part}")
                read[third] = StoredTensor.joined(third, runs).as_one()
        elif ".ff.w1." in name and height % 2 == 0:
            half = height // 2
            read[own] = StoredTensor.joined(own, [Rows(tensor, half, half), Rows(tensor, 0, half)])
        elif own != _ONLY_IN_TRAINING:
            read[own] = tensor
    return read


def _in_its_own_dtype(tensor: StoredTensor) -> StoredTensor:
    """The class is float32. A 16-bit matrix of its blocks is widened for each call, so it can stay in its file."""
    is_matrix = ".transformer_blocks." in tensor.name and len(tensor.shape) == 2 and tensor.is_plain
    if is_matrix and tensor.dtype in (torch.float16, torch.bfloat16):
        return StoredTensor.quantized(tensor.name, tensor.shape, Cast.of(tensor.dtype), [tensor])
    return tensor


def take_statistics(vae: Any, checkpoint: Checkpoint) -> None:
    """ComfyUI's files hold the latents' statistics. The config's are kept only where they are the same, unrounded."""
    for name in ("latents_mean", "latents_std"):
        if name in checkpoint and checkpoint[name].numel == vae.config.latent_channels:
            with torch.device("cpu"):  # A search for files calls this on the meta device.
                values, known = read_whole(checkpoint.pop(name)).flatten(), vae.config.get(name)
                if known is None or not torch.equal(torch.tensor(known, dtype=values.dtype), values):
                    vae.register_to_config(**{name: values.tolist()})


def alter_audio_vae(vae: Any, checkpoint: Checkpoint) -> None:
    """ComfyUI's file has each weight norm folded into its weight."""
    take_statistics(vae, checkpoint)
    for path, layer in vae.named_modules():
        if hasattr(layer, "weight_g") and f"{path}.weight" in checkpoint:
            nn.utils.remove_weight_norm(layer)
