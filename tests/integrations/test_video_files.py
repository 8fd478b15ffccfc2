"""LTX-2 and Wan image to video from ComfyUI's files, through `load_pipeline`."""

import importlib
import json
import re
import shutil
import sys
from unittest import mock

import diffusers
import pytest
import torch
from checkpoints import relative_error
from diffusers.pipelines.ltx2 import LTX2LatentUpsamplerModel
from diffusers.pipelines.wan import pipeline_wan_i2v
from engines import stream_everything
from forcing import split_into
from h3_oracles import diffsynth
from safetensors.torch import load_file, save_file
from templates import ltx, wan
from templates.writing import configs
from video_files import FAMILIES, PICTURE, stand_ins, wan_dit_with_lora, wan_files, wan_loras

from lowvram_init import CheckpointError, UnsupportedError, load_pipeline
from lowvram_init.model import groups
from lowvram_init.model.kinds import Granularity, Kind
from lowvram_init.offload import host_layers
from lowvram_init.planning import stored_formats

pytestmark = pytest.mark.long
UNGUIDED = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
UNGUIDED |= {f"audio_{name}": value for name, value in UNGUIDED.items()}


def two_stages(pipeline, upsampler):
    pipeline.set_progress_bar_config(disable=True)
    given = {"prompt": "a fox", "num_frames": 9, "max_sequence_length": 128, "return_dict": False, **UNGUIDED}
    given["generator"] = torch.Generator().manual_seed(0)
    video, sound = pipeline(width=32, height=32, sigmas=[1.0], output_type="latent", **given)
    video = upsampler(latents=video, output_type="latent", return_dict=False)[0]
    given |= {"latents": video, "audio_latents": sound, "noise_scale": 0.85, "sigmas": [0.85]}
    video, sound = pipeline(width=64, height=64, output_type="pt", **given)
    assert video.shape == (1, 9, 3, 64, 64) and video.std() > 0.05 and sound.std() > 0
    return video.cpu(), sound.cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_ltxs_files_give_the_folders_video_and_sound_in_two_stages(tmp_path_factory, tmp_path, family):
    root, base = stand_ins(tmp_path_factory, family)
    stock = diffusers.LTX2Pipeline.from_pretrained(base, dtype=torch.bfloat16)
    upsampler = LTX2LatentUpsamplerModel.from_config(configs(family, ltx.TINY[family])["latent_upsampler"])
    upsampler.bfloat16().load_state_dict(load_file(ltx.file(root, family, "upsampler")))
    expected = two_stages(stock, diffusers.LTX2LatentUpsamplePipeline(stock.vae, upsampler))

    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    pipeline = load_pipeline(ltx.file(root, family, "dit"), base=bare, device="cpu")
    parts = {"latent_upsampler": ltx.file(root, family, "upsampler"), "vae": None}
    upsampler = load_pipeline(bare, pipeline_class=diffusers.LTX2LatentUpsamplePipeline, device="cpu", **parts)
    assert all(map(torch.equal, two_stages(pipeline, upsampler), expected))


@pytest.mark.exhaustive
def test_ltxs_diffusion_vae_and_an_upsampler_in_time_are_refused(tmp_path_factory, tmp_path):
    root, base = stand_ins(tmp_path_factory, "ltx-2.5")
    tensors = load_file(ltx.file(root, "ltx-2.5", "vae"))
    save_file(
        {name.replace("up_blocks", "stages"): tensor for name, tensor in tensors.items()}, tmp_path / "v.safetensors"
    )
    with pytest.raises(UnsupportedError, match=r"v\.safetensors has no convolutional decoder.*video-vae-conv"):
        load_pipeline(base, vae=tmp_path / "v.safetensors")
    in_time = LTX2LatentUpsamplerModel(mid_channels=32, spatial_upsample=False, temporal_upsample=True)
    save_file(in_time.state_dict(), tmp_path / "u.safetensors")
    with pytest.raises(CheckpointError, match=r"u\.safetensors.*upsampler\.0\."):
        parts = {"latent_upsampler": tmp_path / "u.safetensors", "vae": None}
        load_pipeline(base, pipeline_class=diffusers.LTX2LatentUpsamplePipeline, **parts)


def test_a_lora_leaves_a_quantized_files_other_layers_in_their_file(tmp_path_factory, monkeypatch):
    root, base = stand_ins(tmp_path_factory, "ltx-2.3")
    file, lora = ltx.file(root, "ltx-2.3", "dit", is_quantized=True), ltx.file(root, "ltx-2.3", "lora")

    def load():
        pipeline = load_pipeline(base, transformer=file, loras=[{"path": lora, "scale": 0.5}], device="cpu")
        block = pipeline.transformer.transformer_blocks[0]
        on_host = next(own.host_bytes for own in pipeline._lowvram.report.components if own.name == "transformer")
        return block.ff, on_host

    merged, merged_bytes = load()
    monkeypatch.setattr(stored_formats, "_LARGE", 0)
    beside, beside_bytes = load()
    x = torch.randn(8, 256, dtype=torch.bfloat16)
    assert relative_error(beside(x), merged(x)) < 0.01
    blocks = {name: t for name, t in load_file(file).items() if ".transformer_blocks.0." in name and t.dim() == 2}
    assert merged_bytes - beside_bytes > 0.9 * sum(tensor.nbytes for tensor in blocks.values())
    down = load_file(lora)["diffusion_model.transformer_blocks.0.ff.net.2.lora_A.weight"]
    assert torch.equal(beside.net[2].branch_down, down)
    assert beside.net[2].branch_down.untyped_storage().nbytes() == down.nbytes
    assert str(lora) in open("/proc/self/maps").read()  # noqa: SIM115


def test_auto_leaves_the_connectors_of_a_quantized_file_as_they_are(tmp_path_factory, cli):
    root, base = stand_ins(tmp_path_factory, "ltx-2.3")
    file = ltx.file(root, "ltx-2.3", "dit", is_quantized=True)
    flags = ["--backend", "diffusers", "--quantization", "auto", "--card", "4GB", "--json"]
    found = json.loads(cli("plan", file, "--base", base, *flags)[1])
    assert (found["formats"]["connectors"], found["reasons"]["connectors"]) == ("none", "its file is quantized already")


def test_ltxs_large_layers_stream_or_come_in_pieces_where_whole_components_do_not_fit(tmp_path_factory, monkeypatch):
    """The limits are lowered to the stand-in's sizes, so that the video's text projection counts as huge."""
    monkeypatch.setattr(groups, "_LARGE_LAYER", 256 * 256 * 4)
    monkeypatch.setattr(groups, "_HUGE_LAYER", 768 * 256 * 4)
    monkeypatch.setattr(host_layers, "_PIECE", 768 * 64 * 4)
    with split_into(Granularity.INNER_BLOCKS):
        pipeline = load_pipeline(stand_ins(tmp_path_factory, "ltx-2.3")[1], dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    residency = pipeline._lowvram.requests.residency
    kinds = {group.modules[0]: group.kind for group in residency.groups}
    assert kinds[pipeline.text_encoder.get_input_embeddings()] is Kind.TABLE
    assert kinds[pipeline.connectors.video_text_proj_in] is Kind.TABLE
    assert kinds[pipeline.transformer.time_embed.emb.timestep_embedder.linear_2] is Kind.LAYER

    def latents(prompt):
        given = {"width": 32, "height": 32, "num_frames": 9, "sigmas": [1.0], "max_sequence_length": 128, **UNGUIDED}
        return pipeline(prompt, generator=torch.Generator().manual_seed(0), output_type="latent", **given).frames.cpu()

    expected = latents("a fox")
    stream_everything(residency)
    with mock.patch.object(host_layers, "_linear", wraps=host_layers._linear) as in_pieces:
        # The pipeline strips the space, and the prompt cache does not.
        torch.testing.assert_close(latents("a fox "), expected, rtol=1e-4, atol=1e-4)
    assert in_pieces.called


def test_wans_files_with_a_lora_for_each_dit_give_the_merged_folders_video(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(pipeline_wan_i2v, "prompt_clean", str.strip)  # It needs ftfy.
    root, base = stand_ins(tmp_path_factory, wan.FAMILY)

    def film(pipeline):
        pipeline.set_progress_bar_config(disable=True)
        given = {"width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16}
        given |= {"guidance_scale": 1, "generator": torch.Generator().manual_seed(0), "output_type": "pt"}
        return pipeline(PICTURE, "a fox", **given).frames

    stock = diffusers.WanImageToVideoPipeline.from_pretrained(base, dtype=torch.bfloat16)
    plain = film(stock)
    assert torch.equal(film(load_pipeline(wan_files(root)["transformer"], base=base, device="cpu")), plain)

    stock.transformer.load_state_dict(wan_dit_with_lora(root, "high"))
    stock.transformer_2.load_state_dict(wan_dit_with_lora(root, "low"))
    found = film(load_pipeline(base, components=wan_files(root), loras=wan_loras(root), device="cpu"))
    assert relative_error(found, film(stock)) < 0.2 * relative_error(found, plain)


# DiffSynth's models have Lightricks' own names, so the file below owes nothing to our tables.
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "audio_num_attention_heads": 2}
_VAE = {"latent_channels": 16, "block_out_channels": [32, 64, 128, 128], "decoder_block_out_channels": [16, 32, 32, 64]}


def oracles(family):
    """By their prefixes in an all-in-one file."""
    diffsynth("ltx2_common")
    gradient = importlib.import_module("diffsynth.core.gradient")
    sys.modules["diffsynth.core"].gradient_checkpoint_forward = gradient.gradient_checkpoint_forward
    dit, vae = diffsynth("ltx2_dit"), diffsynth("ltx2_video_vae")
    sizes = {"num_layers": 2, "cross_attention_dim": 256, "audio_cross_attention_dim": 128, "caption_channels": None}
    sizes |= {"apply_gated_attention": True, "cross_attention_adaln": True, **_HEADS}
    if family == "ltx-2.5":
        sizes |= {"ff_bias": False, "use_keyframes_abs_pos_embedding": True, "use_tokenwise_av_ca_scale_shift": True}
    padding = vae.PaddingModeType(configs(family)["vae"]["decoder_spatial_padding_mode"])
    return {
        "dit": dit.LTXModel(**sizes),
        "encoder": vae.LTX2VideoEncoder(out_channels=16, encoder_version="ltx-2.3"),
        "decoder": vae.LTX2VideoDecoder(
            in_channels=16, base_channels=8, decoder_version="ltx-2.3", decoder_spatial_padding_mode=padding
        ),
        "text": diffsynth("ltx2_text_encoder").LTX2TextEncoderPostModules(True, 256, 3, 2, 128, 2, 64, 1, True),
        "sound": diffsynth("ltx2_audio_vae").LTX2AudioDecoder(ch_mult=(1, 1, 1), num_res_blocks=1),
    }


def original_file(models, path):
    """With random values, under the prefixes that DiffSynth's own converters take off."""
    tensors = {}
    prefixes = {"dit": "model.diffusion_model.", "encoder": "vae.encoder.", "decoder": "vae.decoder.", "text": ""}
    for kind, model in models.items():
        for name, tensor in model.state_dict().items():
            full = prefixes.get(kind, "audio_vae.decoder.") + name
            full = re.sub(r"\w+coder\.(?=per_channel)", "", full)
            full = re.sub("^feature_extractor_linear", "text_embedding_projection", full)
            full = re.sub(r"^(audio_)?(embeddings_c)", lambda m: f"{prefixes['dit']}{m[1] or 'video_'}{m[2]}", full)
            spread = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.2
            drawn = torch.randn(tensor.shape) * spread + bool(re.search("norm.weight|std-of", name))
            tensor.copy_(tensors.setdefault(full, drawn))
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_ltxs_renames_agree_with_diffsynth(tmp_path_factory, tmp_path, family):
    torch.manual_seed(0)
    base = shutil.copytree(stand_ins(tmp_path_factory, family)[1], tmp_path / "base")
    (base / "vae/config.json").write_text(json.dumps(configs(family)["vae"] | _VAE))
    models = {kind: model.float().eval() for kind, model in oracles(family).items()}
    file = original_file(models, tmp_path / "original.safetensors")
    own = load_file(base / "audio_vae/diffusion_pytorch_model.safetensors")  # No request runs the sound's encoder.
    unread = {f"audio_vae.{name}": tensor for name, tensor in own.items() if name.startswith("encoder.")}
    save_file(unread, tmp_path / "unread.safetensors")
    parts = dict.fromkeys(("transformer", "connectors", "vae"), file) | {
        "audio_vae": [file, tmp_path / "unread.safetensors"]
    }
    ours = load_pipeline(base, components=parts, dtype=torch.float32, device="cpu")

    def assert_agree(found, expected):
        assert relative_error(found, expected) < 1e-3

    mean, std = (own.view(-1, 1, 1, 1) for own in (ours.vae.latents_mean, ours.vae.latents_std))
    video, latents = torch.randn(1, 3, 9, 64, 64), torch.randn(1, 16, 2, 2, 2)
    assert_agree((ours.vae.encode(video).latent_dist.mode() - mean) / std, models["encoder"](video))
    assert_agree(ours.vae.decode(latents * std + mean).sample, models["decoder"](latents))

    latents = torch.randn(1, 8, 5, 16)
    mean, std = (own.view(8, 1, 16) for own in (ours.audio_vae.latents_mean, ours.audio_vae.latents_std))
    assert_agree(ours.audio_vae.decode(latents * std + mean).sample, models["sound"](latents))

    states, mask = torch.randn(3, 1, 128, 256), (torch.arange(128) >= 100)[None].long()
    prompts = models["text"].process_hidden_states(tuple(states), mask)[:2]
    for found, expected in zip(ours.connectors(states.movedim(0, -1), mask), prompts, strict=False):
        assert_agree(found, expected)

    dit, sigma = ours.transformer, torch.tensor([0.7])
    video, sound = torch.randn(1, 12, 128), torch.randn(1, 5, 128)
    places = dit.rope.prepare_video_coords(1, 2, 2, 3, "cpu"), dit.audio_rope.prepare_audio_coords(1, 5, "cpu")
    times = sigma.expand(1, 12, 1), sigma.expand(1, 5, 1)
    expected = models["dit"](video, places[0], prompts[0], times[0], sound, places[1], prompts[1], times[1], sigma)
    given = {"video_coords": places[0], "audio_coords": places[1], "use_cross_timestep": True, "return_dict": False}
    found = dit(video, sound, *prompts, timestep=1000 * sigma, sigma=1000 * sigma, **given)
    for pair in zip(found, expected, strict=True):
        assert_agree(*pair)
