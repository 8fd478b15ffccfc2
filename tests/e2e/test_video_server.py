"""LTX-2 and Wan image to video in vLLM-Omni, from ComfyUI's files."""

import contextlib
import io
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from engines import engine, stream_everything
from forcing import forced, input_shapes, psnr
from safetensors.torch import save_file
from templates import ltx, wan
from threaded_server import threaded_server
from video_files import FAMILIES, PICTURE, stand_ins, wan_dit_with_lora, wan_files, wan_loras

from lowvram_init import OptionError

pytestmark = pytest.mark.slow
RECIPES = Path(__file__).parents[2] / "recipes"
SHORT = {"stage_1_sigmas": [1.0, 0.0], "stage_2_sigmas": [0.85, 0.0]}


def film(running, image=PICTURE, size=128, frames=17, **params):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    prompt = {"prompt": "a fox"} | ({"multi_modal_data": {"image": image}} if image else {})
    params = OmniDiffusionSamplingParams(width=size, height=size, num_frames=frames, seed=1, **params)
    output = running.omni.generate(prompt, params, use_tqdm=False)[0]
    return np.asarray(output.images), np.asarray((output.multimodal_output or {}).get("audio", ()))


def assert_same(found, expected):
    assert expected[0].std() > 0.05
    assert all(np.array_equal(one, other) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_ltxs_files_film_as_the_folder_does_also_streamed_and_with_savers(tmp_path_factory, family):
    """In float32, where the savers' rounding is too small to hide a fault."""
    root, base = stand_ins(tmp_path_factory, family)
    upsampler = {"latent_upsampler": str(ltx.file(root, family, "upsampler"))}
    with engine(base, lowvram={"components": upsampler}, dtype="float32") as running:
        expected = film(running, extra_args=SHORT)
    with engine(ltx.file(root, family, "dit"), lowvram={"base": str(base)}, dtype="float32") as running:
        pipeline = running.runner.pipeline
        assert type(pipeline).__name__ == "LTX2DistilledTwoStagePipeline"
        assert not [note for note in running.runner.loaded.report.notes if "could not be deferred" in note]
        stream_everything(running.residency)
        assert_same(film(running, extra_args=SHORT), expected)
        with (
            forced(block_chunking={"tokens": 16}, frame_runs={}),
            input_shapes([block.ff for block in pipeline.transformer.transformer_blocks]) as tokens,
            input_shapes([pipeline.vae.decoder.conv_out]) as frames,
        ):
            video, sound = film(running, extra_args=SHORT)
    assert psnr(expected[0], video) > 70
    np.testing.assert_allclose(sound, expected[1], atol=1e-4)
    assert max(shape[1] for shape in tokens) <= 16 and max(shape[2] for shape in frames) <= 10


@pytest.mark.exhaustive
def test_an_undistilled_base_runs_one_guided_stage_and_is_planned_so(tmp_path_factory, tmp_path):
    base = shutil.copytree(stand_ins(tmp_path_factory, "ltx-2.3")[1], tmp_path / "dev")
    path = base / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dynamic_shifting": True, "shift_terminal": 0.1}))
    params = {"num_inference_steps": 2, "extra_args": {"video_stg_blocks": [1], "audio_stg_blocks": [1]}}
    with engine(base, dtype="float32") as running:
        loaded, blocks = running.runner.loaded, running.runner.pipeline.transformer.transformer_blocks
        with input_shapes([blocks[0].ff]) as shapes:
            expected = film(running, **params)
        assert shapes[0][0] == loaded.requests.estimator.activations(loaded.plan.request).batch == 4
        with forced(block_chunking={"tokens": 16}, sequential_batch={}):
            assert psnr(expected[0], film(running, **params)[0]) > 70


@pytest.mark.exhaustive
def test_ltx_2_5_refuses_to_distil_a_dev_file_and_to_run_the_hubs_kernel(tmp_path_factory, tmp_path):
    root, base = stand_ins(tmp_path_factory, "ltx-2.5")
    dev = shutil.copy(ltx.file(root, "ltx-2.5", "dit"), tmp_path / "ltx-2.5-22b-dev-transformer-bf16.safetensors")
    with (
        pytest.raises(OptionError, match="not distilled"),
        engine(base, lowvram={"components": {"transformer": str(dev)}}),
    ):
        pass
    with pytest.raises(OptionError, match="--trust-remote-code"), engine(base, extras={"ltx2_use_conv_vae": False}):
        pass


@pytest.fixture
def recipe(tmp_path_factory, tmp_path, monkeypatch):
    """It gives a page's text, in a folder where the page's paths and LTX-2.3's base lead to the stand-ins."""

    def open_page(name, family):
        root, base = stand_ins(tmp_path_factory, family)
        (tmp_path / "ComfyUI").symlink_to(root / "ComfyUI")
        (tmp_path / "diffusers").mkdir()
        (tmp_path / "diffusers/LTX-2.3-Distilled-Diffusers").symlink_to(base)
        monkeypatch.chdir(tmp_path)
        return (RECIPES / name).read_text().replace("\\\n", ""), base

    return open_page


@contextlib.contextmanager
def as_written(cli, page, number, base):
    """Starts the page's server of that number. It gives a way to send the page's request, at a tiny size."""
    _, *words = shlex.split(re.findall("^lowvram serve .*", page, re.MULTILINE)[number])
    status, line, error = cli(*words, *([] if "--base" in words else ["--base", base]), "--dry-run")
    assert status == 0, error
    curl = shlex.split(re.search("^curl .*", page, re.MULTILINE)[0])
    fields = dict(value.split("=", 1) for flag, value in itertools.pairwise(curl) if flag == "-F")
    fields.pop("input_reference", None)
    PICTURE.save(picture := io.BytesIO(), "PNG")

    def send(from_image):
        files = {"input_reference": ("first.png", picture.getvalue(), "image/png")} if from_image else None
        tiny = {"size": "64x64", "num_frames": 9, "seed": 1}
        response = client.post(curl[1].removeprefix("localhost:8000"), data=fields | tiny, files=files)
        assert response.status_code == 200, response.text
        with av.open(io.BytesIO(response.content)) as file:
            video = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
            file.seek(0)
            sound = [frame.to_ndarray() for frame in file.decode(audio=0)] if file.streams.audio else []
        assert video.shape == (9, 64, 64, 3) and video.std() > 5
        return video, sound

    words = shlex.split(line)[2:]
    del words[words.index("--port") : words.index("--port") + 2]
    with threaded_server(*words) as client:
        yield send


@pytest.mark.parametrize("family", FAMILIES)
def test_ltxs_recipe_serves_video_with_sound_from_text_and_from_an_image(recipe, cli, family):
    page, base = recipe("ltx.md", family)
    with as_written(cli, page, list(ltx.FILES).index(family), base) as send:
        (from_text, first), (from_image, second) = send(False), send(True)
    assert not np.array_equal(from_text, from_image)
    for sound in (np.concatenate(frames, axis=1) for frames in (first, second)):
        assert sound.shape[0] == 2 and sound.shape[1] > 48_000 // 4 and sound.std() > 0


@pytest.mark.exhaustive
def test_ltxs_recipe_runs_in_python(recipe):
    code = re.search(r"```python\n(.*?)```", recipe("ltx.md", "ltx-2.3")[0], re.DOTALL)[1]
    sizes = {"640": "32", "352": "32", "1280": "64", "704": "64", "121": "9"}
    exec(re.sub(rf"(?<=[= ])({'|'.join(sizes)})\b", lambda found: sizes[found[0]], code), names := {})
    assert names["video"].shape == (1, 9, 64, 64, 3) and names["video"].std() > 0.05


@pytest.mark.exhaustive
def test_wans_recipe_serves_with_and_without_its_loras(recipe, cli):
    page, base = recipe("video.md", wan.FAMILY)
    videos = []
    for number in range(2):
        with as_written(cli, page, number, base) as send:
            videos.append(send(True)[0])
    assert not np.array_equal(*videos)


@pytest.mark.exhaustive
def test_wans_files_with_a_lora_for_each_dit_film_as_the_merged_folder_does(tmp_path_factory, tmp_path):
    root, base = stand_ins(tmp_path_factory, wan.FAMILY)
    params = {"size": 64, "frames": 5, "num_inference_steps": 4, "guidance_scale": 1.0, "boundary_ratio": 0.85}
    with engine(base, stock=True) as running:
        plain = film(running, **params)
    with engine(wan_files(root)["transformer"], lowvram={"base": str(base)}) as running:
        assert_same(film(running, **params), plain)
    merged = shutil.copytree(base, tmp_path / "merged")
    for noise, name in (("high", "transformer"), ("low", "transformer_2")):
        save_file(wan_dit_with_lora(root, noise), merged / name / "diffusion_pytorch_model.safetensors")
    with engine(merged, stock=True) as running:
        expected = film(running, **params)[0]
    with engine(base, lowvram={"components": wan_files(root), "loras": wan_loras(root)}) as running:
        assert psnr(expected, film(running, **params)[0]) > max(40, psnr(expected, plain[0]) + 10)
        blocks = running.runner.pipeline.transformer_2.blocks
        with forced(block_chunking={"tokens": 8}), input_shapes([block.ffn for block in blocks]) as shapes:
            assert psnr(expected, film(running, **params)[0]) > max(40, psnr(expected, plain[0]) + 10)
        assert max(shape[1] for shape in shapes) == 8
