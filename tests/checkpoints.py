"""Small checkpoints, written by transformers and safetensors themselves, and ways to spoil them."""

import codecs
import json
import struct

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3]])
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def write_lm(folder, dtype=torch.bfloat16, shard="1GB", variant=None, seed=0, **config):
    """A language model with biases on q, k and v, whose weights have heavy tails and outlier channels."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.mul_((torch.randn_like(parameter) / 2 + torch.randn(parameter.shape[1]) / 2).exp())
            else:
                parameter.add_(torch.randn_like(parameter) / 10)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, variant=variant)
    return folder


def stock_lm(folder, **kwargs):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **kwargs)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def split_file(path):
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join_file(path, header, body):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def edit_header(path, name, **changes):
    header, body = split_file(path)
    header[name] |= changes
    join_file(path, header, body)


def relative_error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def with_marks(folder, mark=codecs.BOM_UTF8, encoding="utf-8"):
    for path in folder.glob("*.json"):
        path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    return folder
