"""Write random or hollow safetensors shards for a model that was built on meta."""

import json
import math
import struct
from pathlib import Path

import torch

SHARD_BYTES = 5 * 10**9


def random_tensor(name: str, shape: torch.Size, device: str) -> torch.Tensor:
    noise = torch.randn(shape, device=device)
    if len(shape) > 1 and "gamma" not in name:
        return (noise / math.sqrt(math.prod(shape[1:]))).bfloat16()
    return (noise * 0.02 + (0 if name.endswith("bias") else 1)).bfloat16()


def write_weights(model: torch.nn.Module, folder: Path, stem: str, hollow: bool, device: str = "cpu") -> None:
    """Write bf16 shards one tensor at a time, so any size fits in memory. The values are drawn on `device`."""
    shards: list[dict[str, torch.Size]] = [{}]
    tied = getattr(model, "all_tied_weights_keys", {})
    for name, tensor in model.state_dict().items():
        if name in tied:
            continue
        if sum(2 * s.numel() for s in shards[-1].values()) + 2 * tensor.numel() > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor.shape
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = folder / f"{stem}{suffix}.safetensors"
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in sorted(shard):
            start, end = end, end + 2 * shard[name].numel()
            header[name] = {"dtype": "BF16", "shape": list(shard[name]), "data_offsets": [start, end]}
            weight_map[name] = path.name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in [] if hollow else sorted(shard):
                file.write(random_tensor(name, shard[name], device).cpu().view(torch.int16).numpy().data)
            file.truncate(8 + len(text) + end)
    if len(shards) > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
