"""MiniMax H3 in vLLM-Omni. Its stock loader needs the release's own code, so the oracles are its parts."""

import inspect
import io
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import av
import diffusers
import numpy as np
import pytest
import torch
from checkpoints import relative_error
from engines import engine, stream_everything, without_weights
from forcing import ROUNDING_DB, forced, input_shapes, psnr
from h3_oracles import PROMPT, decoded, diffsynth_dit, encoded_prompt, stand_ins, with_lora
from models_folder import configs_of
from PIL import Image
from safetensors.torch import load_file
from templates import minimax_h3, writing
from threaded_server import threaded_server
from torch.utils._pytree import tree_map_only

from lowvram_init import CheckpointError

pytestmark = pytest.mark.slow
PICTURE = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50).convert("RGB")
RECIPE = Path(__file__).parents[2] / "recipes/minimax-h3.md"
FRAMES = 107  # It makes nothing shorter.


@pytest.fixture
def h3(tmp_path_factory):
    return stand_ins(tmp_path_factory)


def named(files):
    return {name: str(path) for name, path in files.items()}


def film(running, image=PICTURE, text="a fox"):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    prompt = {"prompt": text} | ({"multi_modal_data": {"image": image}} if image else {})
    params = OmniDiffusionSamplingParams(width=32, height=32, num_frames=FRAMES, num_inference_steps=2, seed=1)
    output = running.omni.generate(prompt, params, use_tqdm=False)[0]
    video, sound = np.asarray(output.images), np.asarray(output.multimodal_output["audio"])
    assert video.std() > 5 and sound.std() > 0
    return video, sound


def assert_same(found, expected):
    assert all(np.array_equal(one, other) for one, other in zip(found, expected, strict=True))


def assert_is_all_deferred(running):
    assert not [note for note in running.runner.loaded.report.notes if "could not be deferred" in note]


def on_cpu(values):
    def copy(tensor):
        return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)

    return tree_map_only(torch.Tensor, copy, values)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The release's film, once its DiT's rows are seen to be where upstream's own code puts them."""
    from vllm_omni.diffusion.models.minimax_h3.minimax_h3_transformer import _reorder_grouped_qkv_to_qkv

    release = stand_ins(tmp_path_factory).release
    with engine(release) as running:
        assert_is_all_deferred(running)
        dit = running.runner.pipeline.transformer.state_dict()
        for name, stored in load_file(release / "transformer/model.safetensors").items():
            if "qkv_proj" in name:
                stored = _reorder_grouped_qkv_to_qkv(stored, num_query_groups=4, heads_per_group=1, head_dim=128)
            assert torch.equal(dit[name].cpu(), stored), name
        return film(running)


def test_a_dit_whose_row_order_nothing_shows_is_refused(h3, tmp_path):
    file = writing.publish(tmp_path, "my tune", minimax_h3.original_dit(h3.states["transformer"]))
    bare = without_weights(h3.base, tmp_path, "transformer")
    options = {"components": {"transformer": str(file)}}
    with pytest.raises(CheckpointError, match="nothing shows the order"), engine(bare, lowvram=options):
        pass


def test_comfyuis_unquantized_files_film_as_the_release_does(h3, released):
    with engine(h3.base, lowvram={"components": named(h3.files)}) as running:
        assert_same(film(running), released)

        vae, latents = running.runner.pipeline.video_vae, torch.randn(1, 24, 12, 2, 2)
        stock = diffusers.AutoencoderKLMiniMaxH3.from_pretrained(h3.base / "vae")
        mean, std = (torch.tensor(stock.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        frames = stock.decode(latents * std + mean).sample.movedim(1, -1)
        frames = (frames * torch.tensor([0.229, 0.224, 0.225]) + torch.tensor([0.485, 0.456, 0.406])).clamp(0, 1)
        found = vae.decode_latent(latents.to("softcard")).cpu().movedim(1, -1)
        assert (found - 255 * frames).abs().max() < 0.51


@pytest.mark.exhaustive
def test_diffusers_folder_and_comfyuis_dit_in_the_release_film_as_the_release_does(h3, released):
    with engine(h3.base) as running:
        assert_same(film(running), released)
    with engine(h3.release, lowvram={"components": {"transformer": str(h3.files["transformer"])}}) as running:
        assert_same(film(running), released)


@pytest.mark.exhaustive  # test_video_server.py streams and chunks LTX, and test_minimax_h3.py has these oracles.
def test_the_templates_files_agree_with_the_oracles_also_streamed_and_in_chunks(h3):
    """The models run in bfloat16, and the oracles in float32."""
    options = {"components": named(h3.quantized), "loras": [str(h3.lora)], "kernel": "reference"}
    with engine(h3.base, lowvram=options) as running:
        assert_is_all_deferred(running)
        pipeline, calls = running.runner.pipeline, []
        with pipeline.transformer.register_forward_hook(lambda *call: calls.append(on_cpu(call[2:])), with_kwargs=True):
            expected = film(running)
        dit = diffsynth_dit("MiniMaxH3DiTComfyPruned", with_lora(decoded(h3.quantized["transformer"]), h3.lora))
        arguments, outputs = calls[-1]
        taken = inspect.signature(dit.forward).parameters
        oracles = dit(**{name: value for name, value in arguments.items() if name in taken})
        assert max(map(relative_error, outputs, oracles)) < 0.02
        exact, rounded = encoded_prompt(h3.base, h3.quantized["text_encoder"]).values()
        assert relative_error(pipeline.text_encoder(PROMPT).float(), exact) < 1.5 * relative_error(rounded, exact) < 0.1
        weights, x = decoded(h3.quantized["text_encoder"]), torch.randn(4, 5120).bfloat16()
        fused = torch.cat([weights[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"])
        found = pipeline.text_encoder.text_model.layers[0].self_attn.qkv_proj(x.to("softcard"))
        assert relative_error(on_cpu(found), x.float() @ fused.T) < 0.01

        stream_everything(running.residency)
        assert_same(film(running), expected)
        layers = [block.mlp for block in pipeline.transformer.blocks]
        with forced(block_chunking={"tokens": 128}), input_shapes(layers) as shapes:
            assert psnr(expected[0], film(running)[0]) > ROUNDING_DB
        assert max(shape[0] for shape in shapes) <= 128


@pytest.mark.exhaustive
def test_a_lora_in_a_request_gives_what_it_gives_in_the_options(h3):
    options = {"components": {"transformer": str(h3.quantized["transformer"])}}
    with engine(h3.base, lowvram=options | {"loras": [str(h3.lora)]}) as running:
        expected = film(running, None)[0]
    with engine(h3.base, lowvram=options | {"lora_dir": str(h3.lora.parent)}) as running:
        with_it = psnr(expected, film(running, None, f"a fox <lora:{h3.lora.stem}>")[0])
        assert with_it > max(40, psnr(expected, film(running, None)[0]) + 10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["release", "files"])
def test_an_export_films_as_its_source_does(h3, cli, tmp_path, source):
    model, components = (h3.release, {}) if source == "release" else (h3.base, named(h3.quantized))
    with engine(model, quantization="int8", lowvram={"components": components}) as running:
        expected = film(running)
    flags = [f"--component={name}={path}" for name, path in components.items()]
    status, _, errors = cli("export", model, tmp_path / "export", "--quantization", "int8", *flags)
    assert status == 0, errors
    with engine(tmp_path / "export") as running:
        assert_same(film(running), expected)


@pytest.mark.exhaustive
def test_the_dit_for_references_is_known_by_its_name_and_the_vaes_encode_clips_and_sound(h3, tmp_path):
    (file := tmp_path / "minimax_h3_ref2va_pruned_int8_convrot.safetensors").symlink_to(h3.quantized["transformer"])
    with engine(h3.base, lowvram={"components": {"transformer": str(file)}}) as running:
        pipeline = running.runner.pipeline
        assert pipeline.supported_tasks == {"ref2va"}
        rows, length = pipeline.audio_vae.encode_waveform(torch.randn(16_000), 16_000)
        assert (rows.shape, length) == ((80, 32), 40)
        frames = np.zeros((30, 32, 64, 3), np.uint8)
        rows, shape = pipeline.video_vae.encode_video(frames)
        assert (rows.shape, shape) == ((14, 96), (7, 2, 4))
        assert pipeline.video_vae.predict_video_latent_shape(frames) == shape


@pytest.mark.exhaustive
def test_a_vae_of_another_kind_runs_its_code_only_where_that_is_trusted(h3, tmp_path):
    release = shutil.copytree(h3.release, tmp_path / "FL2VA")
    config = minimax_h3.read(release / "audio_vae/config.json")
    del config["source_safetensors_path"]
    (release / "audio_vae/config.json").write_text(json.dumps(config))
    (release / "audio_vae/modeling.py").write_text(OWN_VAE)
    with pytest.raises(CheckpointError, match=r"only its own code can build.*--trust-remote-code"), engine(release):
        pass
    with engine(release, trust_remote_code=True) as running:
        assert film(running, None)[1].max() == 0.25


OWN_VAE = """
import torch

class MiniMaxH3AudioVAE(torch.nn.Module):
    @classmethod
    def from_pretrained(cls, path):
        self = cls()
        self.model = torch.nn.ConvTranspose1d(32, 1, 800, 800)
        return self

    def decode(self, latents):
        return self.model(latents).clamp(-0.25, 0.25)
"""


@pytest.fixture
def recipe(h3, tmp_path, monkeypatch):
    """The page's text, in a folder where its paths and its base lead to the template's stand-ins."""
    for file in (*h3.quantized.values(), h3.lora):
        link = tmp_path / file.relative_to(h3.base.parent)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    configs_of(h3.base, tmp_path / "MiniMaxAI/MiniMax-H3")
    monkeypatch.chdir(tmp_path)
    return RECIPE.read_text().replace("\\\n", "")


@pytest.mark.exhaustive  # test_video_server.py does the same for LTX.
@pytest.mark.parametrize("command", [0, 1], ids=["plain", "turbo"])
def test_the_recipe_serves_a_video_with_sound_from_text_and_from_an_image(recipe, cli, command):
    """Only the request's size and its steps are smaller than the page's."""
    status, line, errors = cli(*shlex.split(re.findall("^lowvram (serve .*)", recipe, re.M)[command]), "--dry-run")
    assert status == 0, errors
    assert f'"num_inference_steps": {(20, 8)[command]}' in line
    curl = shlex.split(re.search("^curl .*", recipe, re.M)[0])
    fields = dict(value.split("=", 1) for flag, value in itertools.pairwise(curl) if flag == "-F")
    fields |= {"size": "64x32", "num_inference_steps": 2, "seed": 1}
    PICTURE.save(picture := io.BytesIO(), "PNG")
    videos = []
    with threaded_server(*shlex.split(re.sub(r" --port \d+", "", line))[2:]) as client:
        for files in (None, {"input_reference": ("first.png", picture.getvalue(), "image/png")}):
            response = client.post(curl[1].removeprefix("localhost:8000"), data=fields, files=files)
            assert response.status_code == 200, response.text
            videos.append(checked_video(io.BytesIO(response.content)))
    assert not np.array_equal(*videos)


def checked_video(mp4):
    with av.open(mp4) as file:
        video = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        file.seek(0)
        sound = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
    assert video.shape == (124, 32, 64, 3) and video.std() > 5
    assert sound.shape[0] == 2 and sound.shape[1] > 5 * 32_000 and sound.std() > 0
    return video


@pytest.mark.exhaustive
def test_the_recipe_runs_in_python(recipe):
    code = re.search(r"```python\n(.*?)```", recipe, re.DOTALL)[1]
    exec(code.replace("864", "64").replace("480", "32"), {})
    checked_video("fox.mp4")
