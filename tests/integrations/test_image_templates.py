"""The files of ComfyUI's image templates, through `load_pipeline`. The oracle is diffusers' loading of the folder."""

import json
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import makers
import pytest
import server
import torch
from checkpoints import TOKENS, edit_json
from engines import stream_everything
from PIL import Image
from safetensors.torch import load_file, save_file
from templates.comfy_folder import Templates

from lowvram_init import CheckpointError, OptionError, load_pipeline
from lowvram_init.cli.probes.images import psnr
from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.phase_layout import GroupSize, find_phases, lay_out

pytestmark = pytest.mark.long
PICTURE = Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50).convert("RGB")
REQUESTS = {
    "krea_2": {"guidance_scale": 0, "max_sequence_length": 16},
    "qwen_image_edit": {"image": PICTURE},
    "flux_2": {"image": PICTURE, "max_sequence_length": 16},
    "sdxl": {},
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return Templates(tmp_path_factory.mktemp("templates"))


@pytest.fixture(autouse=True)
def small_references(monkeypatch):
    """Qwen's pipeline scales every reference up to a megapixel."""
    module = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus"
    for name in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):
        monkeypatch.setattr(f"{module}.{name}", 64 * 64)


def paint(pipeline, family):
    pipeline.set_progress_bar_config(disable=True)
    request = {"prompt": "a fox", "height": 64, "width": 64, "num_inference_steps": 2} | REQUESTS[family]
    return pipeline(**request, generator=torch.Generator().manual_seed(0)).images[0]


def stock(base):
    return diffusers.DiffusionPipeline.from_pretrained(base, dtype=torch.bfloat16).to("softcard")


@pytest.mark.parametrize("family", REQUESTS)
def test_unquantized_files_paint_the_folders_bytes(family, templates, tmp_path):
    template = templates[family]
    expected = paint(stock(template.base), family).tobytes()
    pipeline = load_pipeline(template.bare_base(tmp_path), components=template.files)
    assert paint(pipeline, family).tobytes() == expected
    stream_everything(pipeline._lowvram.requests.residency)
    assert paint(pipeline, family).tobytes() == expected


@pytest.mark.parametrize("family", ["krea_2", "qwen_image_edit", "flux_2"])
def test_the_templates_quantized_files_paint_nearly_the_same(family, templates, tmp_path):
    template = templates[family]
    pipeline = load_pipeline(template.bare_base(tmp_path), components=template.files | template.quantized)
    assert 30 < psnr(paint(stock(template.base), family), paint(pipeline, family)) < 100


def test_the_marker_of_2511_sets_what_an_older_base_lacks(templates, tmp_path):
    template = templates["qwen_image_edit"]
    edit_json((bare := template.bare_base(tmp_path)) / "transformer/config.json", zero_cond_t=False)
    pipeline = load_pipeline(bare, components=template.files)
    assert all(block.zero_cond_t for block in pipeline.transformer.transformer_blocks)


@pytest.mark.exhaustive
def test_a_shortened_encoder_and_a_narrow_decoder_are_exported_and_give_no_logits(templates, tmp_path, cli, card):
    template = templates["flux_2"]
    bare, flags = template.bare_base(tmp_path), [f"--component={name}={file}" for name, file in template.files.items()]
    assert cli("export", bare, tmp_path / "out", "--backend", "diffusers", "-q", "int8", *flags)[0] == 0
    pipeline = load_pipeline(tmp_path / "out")
    assert paint(pipeline, "flux_2") == paint(load_pipeline(template.base, quantization="int8"), "flux_2")
    with pytest.raises(CheckpointError, match=r"stops at layer 30, lacks 'lm_head\.weight'"):
        pipeline.text_encoder(input_ids=TOKENS.to(card)).logits.sum()


@pytest.mark.parametrize(
    ("lacking", "message"),
    [(r"layers\.29\.", "has 29 of the encoder's 32 layers.*output of layer 30"), (r"layers\.12\.", r"layers\.12\.")],
)
def test_an_encoder_without_a_layer_that_is_read_is_refused(lacking, message, templates, tmp_path):
    template = templates["flux_2"]
    state = load_file(template.files["text_encoder"])
    save_file({name: t for name, t in state.items() if not re.search(lacking, name)}, tmp_path / "short.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load_pipeline(template.base, text_encoder=tmp_path / "short.safetensors")


def as_llama_cpp_orders_them(name, weight, head=16):
    """Its converter interleaves the two halves of each head of q and k."""
    is_rotated = re.search(r"self_attn\.[qk]_proj", name)
    return weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2) if is_rotated else weight


@pytest.mark.parametrize("format", ["BF16", "Q8_0"])
def test_mistral_loads_from_a_gguf_with_no_tower(format, templates, tmp_path):
    template = templates["flux_2"]
    text = {n: t for n, t in load_file(template.base / "text_encoder/model.safetensors").items() if "language" in n}
    kinds = makers.in_turn(text, [format], 32)
    ordered = {name: as_llama_cpp_orders_them(name, tensor) for name, tensor in text.items()}
    makers.write_gguf(tmp_path / "mistral.gguf", ordered, kinds, lambda name: makers.llama_cpp_name(name, "llama"))
    values = makers.write_gguf(tmp_path / "unordered.gguf", text, kinds)
    save_file({name: tensor.bfloat16() for name, tensor in values.items()}, tmp_path / "decoded.safetensors")
    ours, decoded = (
        load_pipeline(template.base, text_encoder=tmp_path / name) for name in ("mistral.gguf", "decoded.safetensors")
    )
    assert paint(ours, "flux_2") == paint(decoded, "flux_2")


def test_an_sdxl_checkpoint_has_the_weights_that_diffusers_takes_from_it(templates):
    template = templates["sdxl"]
    file = str(template.files["unet"])
    theirs = diffusers.StableDiffusionXLPipeline.from_single_file(file, config=str(template.base), dtype=torch.bfloat16)
    ours = load_pipeline(template.base, components=template.files, device="cpu")
    for name in template.files:
        torch.testing.assert_close(getattr(ours, name).state_dict(), getattr(theirs, name).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("markers", "header", "settings"),
    [
        (["v_pred", "ztsnr"], None, {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}),
        pytest.param([], {"modelspec.prediction_type": "v"}, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_checkpoint_that_predicts_v_gets_such_a_scheduler_and_keeps_it_in_an_export(
    markers, header, settings, templates, tmp_path, cli
):
    template, file = templates["sdxl"], tmp_path / "noob.safetensors"
    save_file(load_file(template.files["unet"]) | {name: torch.zeros(0) for name in markers}, file, header)
    theirs = stock(template.base)
    epsilon = paint(theirs, "sdxl")
    theirs.scheduler = theirs.scheduler.from_config(theirs.scheduler.config, prediction_type="v_prediction", **settings)
    bare = template.bare_base(tmp_path)
    pipeline = load_pipeline(bare, components=dict.fromkeys(template.files, file))
    assert paint(pipeline, "sdxl") == paint(theirs, "sdxl") != epsilon
    assert json.loads((bare / "scheduler/scheduler_config.json").read_text())["prediction_type"] == "epsilon"
    # People change the sampler like this, and diffusers then leaves out what it takes for defaults.
    assert diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config).config.prediction_type[0] == "v"
    flags = [f"--component={name}={file}" for name in template.files]
    assert cli("export", bare, tmp_path / "out", "--backend", "diffusers", "-q", "int8", *flags)[0] == 0
    assert load_pipeline(tmp_path / "out").scheduler.config.prediction_type == "v_prediction"


def test_a_marked_checkpoint_is_refused_under_a_scheduler_with_no_such_setting(templates, tmp_path):
    template, file = templates["sdxl"], tmp_path / "noob.safetensors"
    save_file(load_file(template.files["unet"]) | {"ztsnr": torch.zeros(0)}, file)
    bare = template.bare_base(tmp_path)
    edit_json(bare / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
    with pytest.raises(CheckpointError, match=r"noob\.safetensors is marked ztsnr.*PNDMScheduler"):
        load_pipeline(bare, components=dict.fromkeys(template.files, file))
    with pytest.raises(OptionError, match=r"marked ztsnr.*rescale_betas_zero_snr=True"):
        load_pipeline(template.base, unet=file, scheduler=diffusers.EulerDiscreteScheduler())


def test_a_prompt_upsamplers_blocks_come_to_the_card_for_its_phase_and_an_encoders_stream():
    blocks = [
        GroupSize(name, Role.ENCODER, Kind.BLOCK, 10, writes_text=name == "upsampler")
        for name in ["encoder", "upsampler"] * 3
    ]
    streamed = [lay_out(phase, blocks, room=30).streamed_bytes for phase in find_phases(blocks)]
    assert streamed == [30, 0]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_flux_3_on_the_newer_diffusers(tmp_path):
    env = server.environment(card_mib=4000, next_diffusers=True)
    script = Path(__file__).parents[1] / "flux_3_checks.py"
    done = subprocess.run([sys.executable, script, tmp_path], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    plan = json.loads(done.stdout)
    assert plan["fits"]
    assert all(plan["components"][name]["file_bytes"] for name in ("transformer", "text_encoder", "prompt_upsampler"))
