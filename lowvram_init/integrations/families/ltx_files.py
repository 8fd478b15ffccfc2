"""Each of LTX-2's components, out of files that hold several under Lightricks' own names. Nothing but names differs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lowvram_init.errors import UnsupportedError
from lowvram_init.integrations.families.renames import renamed

if TYPE_CHECKING:
    from torch import Tensor

    from lowvram_init.checkpoint.sources import Checkpoint

_DIT = r"(model\.)?diffusion_model\."
# The first pattern that a tensor's name starts with tells whose it is.
_OWNERS = {
    "connectors": rf"({_DIT})?(video|audio)_embeddings_connector\.|text_embedding_projection\.",
    "transformer": _DIT,
    "vae": r"vae\.",
    "audio_vae": r"audio_vae\.",
    "vocoder": r"vocoder\.",
}
_QK_NORMS = (r"\.([qk])_norm\.", r".norm_\1.")
_TRANSFORMER = (
    (f"^{_DIT}", ""), _QK_NORMS, (r"patchify_proj\.", "proj_in."), (r"^(audio_)?adaln_single\.", r"\1time_embed."),
    (r"prompt_adaln_single\.", "prompt_adaln."),
    (r"^av_ca_(video|audio)_scale_shift_adaln_single\.", r"av_cross_attn_\1_scale_shift."),
    (r"^av_ca_a2v_gate_adaln_single\.", "av_cross_attn_video_a2v_gate."),
    (r"^av_ca_v2a_gate_adaln_single\.", "av_cross_attn_audio_v2a_gate."),
    (r"scale_shift_table_a2v_ca_(video|audio)$", r"\1_a2v_cross_attn_scale_shift_table"),
)  # fmt: skip
_CONNECTORS = (
    (f"^{_DIT}", ""), _QK_NORMS, (r"_embeddings_connector\.", "_connector."),
    (r"\.transformer_1d_blocks\.", ".transformer_blocks."),
    (r"^text_embedding_projection\.(video_|audio_)?aggregate_embed\.", r"\1text_proj_in."),
)  # fmt: skip
_STATISTICS = (r"^per_channel_statistics\.(mean|std)-of-means$", r"latents_\1")
_UNREAD_STATISTICS = re.compile(r"per_channel_statistics\.(channel|mean-of-stds.*)")
_VOCODER = (
    (r"(^|\.)ups\.", r"\1upsamplers."), (r"(^|\.)resblocks\.", r"\1resnets."), (r"conv_pre\.", "conv_in."),
    (r"conv_post\.", "conv_out."), (r"act_post\.", "act_out."), (r"\.downsample\.lowpass\.", ".downsample."),
)  # fmt: skip
_GEMMA_3 = ((r"^vision_model\.", "vision_tower."),)
_GEMMA_4 = (
    (r"^vision_model\.", "embed_vision."), (r"^multi_modal_projector\.", "embed_vision.multimodal_embedder."),
    (r"^audio_projector\.", "embed_audio."),
)  # fmt: skip
_VAE_BLOCK = re.compile(r"(encoder\.down|decoder\.up)_blocks\.(\d+)\.(.*)")


def convert_transformer(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """diffusers' own converter lacks the layers that LTX-2.3 added."""
    return {renamed(name, _TRANSFORMER): tensor for name, tensor in checkpoint.items()}


def read_transformer(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return _part(checkpoint, "transformer")


def read_connectors(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Their blocks come with the DiT. Their projections do too in LTX-2.3, and come with the encoder in LTX-2.5."""
    own = {name: stored for name, stored in checkpoint.items() if _owner(name) == "connectors"}
    return _with_names(own or checkpoint, _CONNECTORS)


def read_vae(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    tensors = _with_names(_part(checkpoint, "vae"), [(r"^vae\.", ""), _STATISTICS])
    if not any(name.startswith("encoder.down_blocks.0.res_blocks.") for name in tensors):
        return tensors
    if not any(name.startswith("decoder.up_blocks.") for name in tensors):
        raise UnsupportedError(
            f"{next(iter(tensors.values())).file.path} has no convolutional decoder. LTX-2.5's diffusion decoder "
            "cannot be loaded from a file: name ltx-2.5-video-vae-conv-bf16.safetensors as the vae."
        )
    levels = len(config.get("block_out_channels", ()))
    names = {name: _vae_name(name, levels) for name in tensors if not _UNREAD_STATISTICS.fullmatch(name)}
    return {new: tensors[old].renamed(new) for old, new in names.items()}


def read_audio_vae(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return _with_names(_part(checkpoint, "audio_vae"), [(r"^audio_vae\.", ""), _STATISTICS])


def read_vocoder(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """A vocoder with bandwidth extension has a part that is called `vocoder` too."""
    if not any("conv_pre." in name for name in checkpoint):
        return checkpoint
    tensors = _part(checkpoint, "vocoder")
    if all(name.startswith("vocoder.") for name in tensors):
        tensors = _with_names(tensors, [(r"^vocoder\.", "")])
    return _with_names(tensors, _VOCODER)


def read_gemma_3(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return _with_names(_part(checkpoint, "text_encoder"), _GEMMA_3)


def read_gemma_4(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return _with_names(_part(checkpoint, "text_encoder"), _GEMMA_4)


def read_upsampler(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """It runs once in a request, so its gigabyte is better left in its file than kept on the host."""
    for stored in checkpoint.values():
        stored.file.best_mapped = True
    return checkpoint


def upsampler_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    """Of one that doubles the width and the height. Any other file then fails to fit."""
    first = checkpoint.get("initial_conv.weight")
    if first is None or len(first.shape) != 5:
        return {}
    found = {
        "mid_channels": first.shape[0],
        "num_blocks_per_stage": sum(bool(re.fullmatch(r"res_blocks\.\d+\.conv1\.weight", name)) for name in checkpoint),
        "use_rational_resampler": "upsampler.conv.weight" in checkpoint,
    }
    return {key: value for key, value in found.items() if config.get(key) != value}


def _owner(name: str) -> str | None:
    return next((owner for owner, start in _OWNERS.items() if re.match(start, name)), None)


def _part(checkpoint: Checkpoint, component: str) -> Checkpoint:
    """Tensors that are nobody's stay, so that none is dropped unseen. Another component's file stays whole."""
    return {name: stored for name, stored in checkpoint.items() if _owner(name) in (component, None)} or checkpoint


def _with_names(checkpoint: Checkpoint, rules: Iterable[tuple[str, str]]) -> Checkpoint:
    names = {name: renamed(name, rules) for name in checkpoint}
    return {new: checkpoint[old].renamed(new) for old, new in names.items()}


def _vae_name(name: str, levels: int) -> str:
    """The original counts resampling layers as blocks, and has the middle block next to the latent."""
    found = _VAE_BLOCK.fullmatch(name)
    if found is None:
        return name
    number, rest = int(found[2]), found[3].replace("res_blocks.", "resnets.")
    if found[1] == "encoder.down":
        if number == 2 * levels:
            return f"encoder.mid_block.{rest}"
        return f"encoder.down_blocks.{number // 2}.{'downsamplers.0.' * (number % 2)}{rest}"
    if number == 0:
        return f"decoder.mid_block.{rest}"
    return f"decoder.up_blocks.{(number - 1) // 2}.{'upsamplers.0.' * (number % 2)}{rest}"
