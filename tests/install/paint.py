"""For check.sh: paint with the installed package, from a GGUF with and without a LoRA."""

import sys
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

import lowvram_init


def paint(pipeline: Any) -> np.ndarray:
    pipeline.set_progress_bar_config(disable=True)
    request = {"prompt": "a fox", "width": 64, "height": 64, "num_inference_steps": 2, "output_type": "np"}
    image = pipeline(**request, generator=torch.Generator().manual_seed(0)).images[0]
    assert image.shape[:2] == (64, 64) and np.isfinite(image).all() and image.std() > 0.01, "the image is blank"
    return image


def main(inputs: Path) -> None:
    assert Path(lowvram_init.__file__).is_relative_to(sys.prefix), "this is not the installed package"
    print(", ".join(f"{library.__name__} {library.__version__}" for library in (torch, diffusers, transformers)))
    lora, components = inputs / "lora.safetensors", {"transformer": inputs / "dit.gguf"}
    pipeline = lowvram_init.load_pipeline(inputs / "tiny", components=components)
    plain = paint(pipeline)
    assert np.array_equal(paint(pipeline), plain), "one seed gives two images"
    styled = paint(lowvram_init.load_pipeline(inputs / "tiny", components=components, loras=[lora]))
    pipeline.load_lora_weights(lora)
    move, miss = (np.abs(styled - other).mean() for other in (plain, paint(pipeline)))
    print(f"The LoRA moves a pixel by {move:.4f} on average. Added through PEFT, it is {miss:.4f} from that image.")
    assert move > 1 / 255, "the LoRA changes nothing"
    assert miss < move / 2, "the two ways to add a LoRA disagree"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
