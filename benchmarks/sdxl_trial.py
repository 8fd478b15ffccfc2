"""Full-size SDXL in bf16, hollow, through `load_pipeline` on the software card. It must answer within 2,500 MiB."""

import json
import os
import sys

import rig
from rig import server

MOST_MIB = 2_500


def main() -> int:
    folder = rig.full_size("sdxl")
    os.environ.update(server.environment(card_mib=15_000, hollow=True))
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)  # the card comes with `import torch`
    import torch

    from lowvram_init import load_pipeline

    pipeline = load_pipeline(folder, vram=f"{MOST_MIB}MiB")
    image = pipeline("a red fox in snow", height=1024, width=1024, num_inference_steps=3).images[0]
    peak = torch.accelerator.max_memory_reserved() >> 20
    print(json.dumps({"size": image.size, "card_mib": peak}))
    return int(peak > MOST_MIB or image.size != (1024, 1024))


if __name__ == "__main__":
    sys.exit(main())
