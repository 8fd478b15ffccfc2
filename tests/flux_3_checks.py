"""FLUX.3-klein against diffusers' own loading. It needs diffusers 0.43, so a test runs it as a program."""

import sys
from pathlib import Path

import diffusers
import torch
from engines import offload_everything
from templates import flux_3

from lowvram_init import load_pipeline
from lowvram_init.cli.main import main
from lowvram_init.cli.probes.images import psnr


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
main(["plan", str(bare), "--json", *(f"--component={name}={file}" for name, file in template.files.items())])
