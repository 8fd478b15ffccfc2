"""FLUX.3-klein against diffusers' own loading. It needs diffusers 0.43, so a test runs it as a program."""

import os
import re
import sys
from pathlib import Path

import diffusers
import torch
from engines import offload_everything
from PIL import Image
from templates import flux_3

from lowvram_init import load_pipeline
from lowvram_init.cli.main import main
from lowvram_init.cli.probes.images import psnr

BASE = "black-forest-labs/flux-3-image-klein"
PAGE = Path(__file__).parents[1] / "recipes/templates.md"


def paint(pipeline, prompt="a fox"):
    """The caption that was encoded, and the image."""
    request = {"prompt": prompt, "height": 64, "width": 64, "num_inference_steps": 2}
    request |= {"max_new_tokens": 4} if "prompt_upsampler" in pipeline.component_names else {}
    result = pipeline(**request, generator=torch.Generator().manual_seed(0), output=["prompt", "images"])
    return result["prompt"], result["images"][0]


out = Path(sys.argv[1])
template = flux_3.write(out)
stock = diffusers.ModularPipeline.from_pretrained(str(template.base))
stock.load_components(dtype=torch.bfloat16)
caption, expected = paint(stock.to("softcard"))
assert caption != "a fox"

bare = template.bare_base(out / "bare")
(out / "flux-3-image-klein-pup/model.safetensors").unlink()
pipeline = load_pipeline(bare, components=template.files)
assert paint(pipeline) == (caption, expected)

# The upsampler runs once for each token, so its blocks come to the card once, and do not stream.
residency, streamed = pipeline._lowvram.requests.residency, []
offload_everything(residency)
block = next(group for group in residency.groups if group.name.startswith("prompt_upsampler") and group.kind.streams)
pipeline.prompt_upsampler.lm_head.register_forward_pre_hook(lambda *_: streamed.append(block.offloaded))
assert paint(pipeline) == (caption, expected)
assert streamed == [False] * 4, streamed

files = template.files | template.quantized
assert paint(load_pipeline(bare, components=files))[0] != "a fox"
del files["prompt_upsampler"]
assert 30 < psnr(expected, paint(load_pipeline(bare, components=files, prompt_upsampler=None), caption)[1]) < 100

# The recipe, with a small image and a short caption. Tiny shapes do not show the base.
template.as_downloaded(out, BASE)
(code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
code = code.replace("height=1024, width=1024", "height=64, width=64, max_new_tokens=4")
os.chdir(out)
exec(code.replace('.safetensors"', '.safetensors", base=BASE'))
assert Image.open("fox.png").size == (64, 64)

full = flux_3.write(out / "full", full=True)
full.as_downloaded(out / "full", BASE)
os.chdir(out / "full")
main(["plan", str(full.quantized["transformer"]), "--card", "4GB", "--ram", "12GiB", "--json"])
