"""What an SDXL checkpoint holds beside its UNet's weights: OpenCLIP's names, and marks of how it was trained."""

import re
import shutil

import makers
import pytest
import torch
from checkpoints import edit_json, relative_error
from original_names import to_original
from safetensors.torch import load_file, save_file
from templates import sdxl

from lowvram_init import CheckpointError, load, load_pipeline

pytestmark = pytest.mark.long
UNET = "unet/diffusion_pytorch_model.safetensors"
OPEN_CLIP = {
    r"^text_model\.": "", r"^embeddings\.position_embedding\.weight": "positional_embedding", r"^embeddings\.": "",
    "final_layer_norm": "ln_final", r"^encoder\.layers": "transformer.resblocks", "self_attn": "attn",
    "layer_norm": "ln_", "fc1": "c_fc", "fc2": "c_proj",
}  # fmt: skip


def test_the_second_encoder_loads_from_open_clips_names(families, tmp_path):
    tensors = {}
    for name, tensor in load_file(families["sdxl"] / "text_encoder_2/model.safetensors").items():
        for pattern, to in OPEN_CLIP.items():
            name = re.sub(pattern, to, name)
        tensors[name] = tensor + torch.rand_like(tensor)
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    tensors["text_projection"] = tensors.pop("text_projection.weight").T.contiguous()
    save_file({f"conditioner.embedders.1.model.{name}": t for name, t in tensors.items()}, tmp_path / "xl.safetensors")

    model = load(families["sdxl"], subfolder="text_encoder_2", weights=tmp_path / "xl.safetensors", device="cpu")
    attention = next(layer for name, layer in model.named_modules() if name.endswith("layers.1.self_attn"))
    fused = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert torch.equal(fused, tensors["transformer.resblocks.1.attn.in_proj_weight"])
    assert torch.equal(model.text_projection.weight, tensors["text_projection"].T)


@pytest.mark.parametrize(
    ("marker", "header", "setting"),
    [
        ("v_pred", {}, {"prediction_type": "v_prediction"}),
        ("ztsnr", {}, {"rescale_betas_zero_snr": True}),
        (None, {"modelspec.predict_key": "v"}, {"prediction_type": "v_prediction"}),
        (None, {"modelspec.prediction_type": "v"}, {"prediction_type": "v_prediction"}),
    ],
)
def test_a_marked_unet_loads_only_under_a_scheduler_that_agrees(marker, header, setting, families, tmp_path):
    base, file = shutil.copytree(families["sdxl"], tmp_path / "base"), tmp_path / "tune.safetensors"
    state = load_file(base / UNET)
    save_file(state | ({marker: torch.zeros(0)} if marker else {}), file, header)
    with pytest.raises(CheckpointError, match=rf"tune\.safetensors is marked .* has \"{min(setting)}\""):
        load(base, subfolder="unet", weights=file, unused=["v_pred", "ztsnr"])
    edit_json(base / "scheduler/scheduler_config.json", **setting)
    assert torch.equal(load(base, subfolder="unet", weights=file, device="cpu").conv_in.weight, state["conv_in.weight"])


def test_a_unet_loads_from_a_gguf_with_recorded_shapes(tmp_path):
    template = sdxl.write(tmp_path)
    state = load_file(template.base / UNET)
    original = to_original("sdxl", state)
    kinds = {name: "Q8_0" for name, tensor in original.items() if tensor.dim() > 1 and tensor.numel() % 256 == 0}
    values = makers.write_gguf(tmp_path / "unet.gguf", original, kinds, shapes="recorded")
    save_file(values, tmp_path / "decoded.safetensors")
    inputs = torch.randn(1, 4, 8, 8), 500, torch.randn(1, 3, 96)
    added = {"added_cond_kwargs": {"text_embeds": torch.randn(1, 128), "time_ids": torch.ones(1, 6)}}
    ours, decoded = (
        load(template.base, subfolder="unet", weights=tmp_path / name, device="cpu", dtype=torch.float32)
        for name in ("unet.gguf", "decoded.safetensors")
    )
    assert relative_error(ours(*inputs, **added).sample, decoded(*inputs, **added).sample) < 1e-5
    name = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q.weight"
    assert ours.state_dict()[name].nbytes == state[name].numel() * 34 // 32


def test_leftovers_of_training_are_passed_over_and_signs_of_another_schedule_are_not(tmp_path):
    template, file = sdxl.write(tmp_path), tmp_path / "merge.safetensors"
    leftovers = [
        "alphas_cumprod", "sqrt_recipm1_alphas_cumprod", "posterior_variance", "denoiser.sigmas", "model_ema.decay",
        "first_stage_model.model_ema.num_updates", "first_stage_model.loss.logvar", "model.model_sampling.sigmas",
        "conditioner.embedders.1.model.transformer.text_model.embeddings.position_ids",
    ]  # fmt: skip
    tensors = load_file(template.files["unet"]) | {name: torch.ones(2) for name in leftovers}
    save_file(tensors, file)
    pipeline = load_pipeline(file, base=template.bare_base(tmp_path / "bare"), device="cpu")
    assert torch.equal(pipeline.unet.conv_in.weight, tensors["model.diffusion_model.input_blocks.0.0.weight"])
    assert torch.equal(pipeline.vae.quant_conv.weight, tensors["first_stage_model.quant_conv.weight"])
    save_file(tensors | {"edm_vpred.sigma_max": torch.ones(())}, tmp_path / "cosxl.safetensors")
    with pytest.raises(CheckpointError, match=r"edm_vpred\.sigma_max"):
        load_pipeline(tmp_path / "cosxl.safetensors", base=template.base, device="cpu")
