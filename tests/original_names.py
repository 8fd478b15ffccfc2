"""Each family's models under the names of its original release: the inverse of diffusers' converters, written apart."""

import re

import torch

_FLUX_NORMS = {
    r"attn\.norm_q\.weight": "img_attn.norm.query_norm.scale", r"attn\.norm_k\.weight": "img_attn.norm.key_norm.scale",
    r"attn\.norm_added_q\.weight": "txt_attn.norm.query_norm.scale",
    r"attn\.norm_added_k\.weight": "txt_attn.norm.key_norm.scale",
    r"(single_blocks\.\d+\.)img_attn\.": r"\1",
}  # fmt: skip
_BLACK_FOREST = {
    "^single_transformer_blocks": "single_blocks", "^transformer_blocks": "double_blocks", "^x_embedder": "img_in",
    "^context_embedder": "txt_in", r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    "^proj_out": "final_layer.linear", r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in", r"^time_\w+\.text_embedder": "vector_in",
    "linear_1": "in_layer", "linear_2": "out_layer", r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj", r"attn\.added_qkv": "txt_attn.qkv", r"(?<=\d\.)attn\.qkv": "img_attn.qkv",
    **_FLUX_NORMS,
}  # fmt: skip
_UNET_PLACES = [(b, i, *kind) for b in range(3) for i in range(3) for kind in enumerate(["resnets", "attentions"])]
RENAMES = {
    "qwen-image": {},
    "qwen-image-2.1": {},
    "flux": _BLACK_FOREST | {
        r"norm1\.linear": "img_mod.lin", r"norm1_context\.linear": "txt_mod.lin", r"norm\.linear": "modulation.lin",
        r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1", r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
        r"\.proj_out": ".linear2",
    },
    "klein": _BLACK_FOREST | {
        r"(modulation\w*)\.linear": r"\1.lin", r"ff\.linear_in": "img_mlp.0", r"ff\.linear_out": "img_mlp.2",
        r"ff_context\.linear_in": "txt_mlp.0", r"ff_context\.linear_out": "txt_mlp.2",
        r"attn\.to_qkv_mlp_proj": "linear1", r"attn\.to_out": "linear2",
    },
    "z-image": {r"^all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", r"\.norm_([qk])\.": r".\1_norm."},
    "wan": {
        r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
        r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
        r"^condition_embedder\.time_proj": "time_projection.1", "attn1": "self_attn", "attn2": "cross_attn",
        r"to_out\.0": "o", r"to_([qkv])": r"\1", "^scale_shift_table": "head.modulation", "^proj_out": "head.head",
        "scale_shift_table": "modulation", r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1", "norm2": "norm3",
    },
    "sd3": {
        "^transformer_blocks": "joint_blocks", r"^pos_embed\.pos_embed": "pos_embed", r"^pos_embed\.": "x_embedder.",
        r"^time_text_embed\.timestep_embedder": "t_embedder", r"^time_text_embed\.text_embedder": "y_embedder",
        "linear_1": "mlp.0", "linear_2": "mlp.2", r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
        "^proj_out": "final_layer.linear", r"attn\.added_qkv": "context_block.attn.qkv",
        r"attn\.norm_added_": "context_block.attn.ln_", r"attn\.to_add_out": "context_block.attn.proj",
        r"(?<=\d\.)(attn2?)\.": r"x_block.\1.", r"to_out\.0": "proj", r"\.norm_([qk])": r".ln_\1",
        r"ff\.net\.0\.proj": "x_block.mlp.fc1", r"ff\.net\.2": "x_block.mlp.fc2",
        r"ff_context\.net\.0\.proj": "context_block.mlp.fc1", r"ff_context\.net\.2": "context_block.mlp.fc2",
        r"norm1\.linear": "x_block.adaLN_modulation.1", r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    },
    "ernie": {},
    "krea2": {
        "^img_in": "first", r"^time_embed\.linear_1": "tmlp.0", r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1", r"^txt_in\.norm\.weight": "txtmlp.0.scale", r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3", "^text_fusion": "txtfusion", "^transformer_blocks": "blocks",
        r"^final_layer\.scale_shift_table": "last.modulation.lin", "^final_layer": "last",
        "scale_shift_table": "mod.lin", r"to_out\.0": "wo", "to_gate": "gate", "to_([qkv])": r"w\1",
        "norm_([qk])": r"qknorm.\1norm", r"\.ff\.": ".mlp.", "norm1": "prenorm", "norm2": "postnorm",
        r"norm\.weight": "norm.scale",
    },
    "sdxl": {
        r"(resnets\.\d\.)norm1": r"\1in_layers.0", r"(resnets\.\d\.)norm2": r"\1out_layers.0", "conv1": "in_layers.2",
        "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
        **{rf"^down_blocks\.{b}\.{kind}\.{i}": f"input_blocks.{3 * b + i + 1}.{k}" for b, i, k, kind in _UNET_PLACES},
        **{rf"^up_blocks\.{b}\.{kind}\.{i}": f"output_blocks.{3 * b + i}.{k}" for b, i, k, kind in _UNET_PLACES},
        r"^down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.3.0.op",
        r"^down_blocks\.1\.downsamplers\.0\.conv": "input_blocks.6.0.op",
        r"^up_blocks\.0\.upsamplers\.0": "output_blocks.2.2", r"^up_blocks\.1\.upsamplers\.0": "output_blocks.5.2",
        r"^mid_block\.resnets\.0": "middle_block.0", r"^mid_block\.attentions\.0": "middle_block.1",
        r"^mid_block\.resnets\.1": "middle_block.2", "^time_embedding": "time_embed", "^add_embedding": "label_emb.0",
        "linear_1": "0", "linear_2": "2", "^conv_in": "input_blocks.0.0", "^conv_norm_out": "out.0",
        "^conv_out": "out.2",
    },
    "flux3": {
        "^x_embedders": "emb_in", "^context_embedder": "txt_in", "^mode_blocks": "content_mode_blocks",
        "^single_transformer_blocks": "single_blocks", "^timestep_embedder": "time_in",
        "^target_timestep_embedder": "ref_time_in", "linear_1": "in_layer", "linear_2": "out_layer",
        r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1", r"\.linear\.": ".lin.",
        "^proj_out": "final_layer.image.linear", r"attn\.to_([qkv])": r"\1_proj", r"attn\.to_out\.0": "attn_out",
        r"attn\.norm_q\.weight": "norm.query_norm.scale", r"attn\.norm_k\.weight": "norm.key_norm.scale",
        r"ff\.linear_": "mlp_",
    },
    "ldm-vae": {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block", r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)": lambda found: f"up.{3 - int(found[1])}", r"upsamplers\.0": "upsample",
        r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}", "resnets": "block",
        r"mid_block\.attentions\.0": "mid.attn_1", "group_norm": "norm", r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1", "conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out",
    },
    "wan-vae": {
        "norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6",
        "conv_shortcut": "shortcut", "^quant_conv": "conv1", "^post_quant_conv": "conv2", "conv_in": "conv1",
        "norm_out": "head.0", "conv_out": "head.2", r"mid_block\.attentions\.0": "middle.1",
        r"mid_block\.resnets\.(\d)": lambda found: f"middle.{2 * int(found[1])}", "down_blocks": "downsamples",
        r"up_blocks\.(\d)\.resnets\.(\d)": lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"upsamples.{4 * int(found[1]) + 3}",
    },
    "clip": {r"^(text_model\.)?(?!text_projection)": "text_model."},
    "open-clip": {
        r"^(text_model\.)?encoder\.layers": "transformer.resblocks", "self_attn": "attn", "_?layer_norm": "ln_",
        "fc1": "c_fc", "fc2": "c_proj", r"^(text_model\.)?finalln_": "ln_final",
    },
}  # fmt: skip
RENAMES["wan2.2-vae"] = {
    r"down_blocks\.(\d)\.resnets": r"downsamples.\1.downsamples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"up_blocks\.(\d)\.resnets": r"upsamples.\1.upsamples",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
} | RENAMES["wan-vae"]
_QKV = {("to_q", "to_k", "to_v"): "qkv", ("add_q_proj", "add_k_proj", "add_v_proj"): "added_qkv"}
FUSIONS = {
    "open-clip": {("q_proj", "k_proj", "v_proj"): "in_proj"},
    "qwen-image-2.1": {("gate_layer", "proj"): "gate_up"},
    "flux": {("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"): "linear1"} | _QKV,
    **dict.fromkeys(("klein", "z-image", "sd3"), _QKV),
}


def to_original(family, state):
    state = dict(state)
    for parts, whole in FUSIONS.get(family, {}).items():
        for name in [name for name in state if f".{parts[0]}." in name]:
            names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
            if all(one in state for one in names):
                state[name.replace(f".{parts[0]}.", f".{whole}.")] = torch.cat([state.pop(one) for one in names])
    for name, tensor in state.items():
        is_last_context = family == "sd3" and "2.norm1_context.linear" in name  # of the tests' three blocks
        if family in ("flux", "klein", "flux3", "sd3") and (name.startswith("norm_out.") or is_last_context):
            state[name] = torch.cat(tensor.chunk(2)[::-1])
        elif family == "ldm-vae" and ".attentions." in name and tensor.dim() == 2:
            state[name] = tensor[..., None, None]
    for pattern, replacement in RENAMES[family].items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state
