"""What the writers of stand-ins share: pipeline folders, and files with ComfyUI's names and formats."""

import hashlib
import json
import re
import struct
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.pipelines import ltx2
from tokenizers import pre_tokenizers

# DiffSynth 2.1.12 recognises published files by an MD5 of their tensors' names and shapes.
FINGERPRINTS = {
    "h3_pruned_int8_convrot": "ac9fdcd56900c9a1a5ef21eaacf6cb76", "h3_int8_convrot": "fb6c399412920c6b817d5c1f43ec62cd",
    "h3_native": "db0197b6919425a5c7102c54e73affc1", "h3_video_vae_native": "24b80900992e2024fab17c991c57da23",
    "qwen3vl_32b_int8_convrot": "d6473c909b72b73afc4fa00c273d1da2", "ltx-2.3_bf16": "f3a83ecf3995dcc4fae2d27e08ad5767",
    "ltx-2.5_int8_convrot": "57343d320cac0bbba58a488b8ebe7187", "wan_i2v_bf16": "5b013604280dd715f8457c6ed6d6a626",
    "krea2_bf16": "2a05e69084a6d608516ee47c8ad03334", "ltx-2.5_audio_vae": "c2488315f13356abb806f9f217f1e803",
    "ltx-2.5_conv_vae": "a1d642eecae96baa9c31d4e405564f49",
}  # fmt: skip
DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int8: "I8", torch.uint8: "U8",
          torch.float8_e4m3fn: "F8_E4M3", torch.int64: "I64"}  # fmt: skip

# Tiny sizes are changes to the published configs. Widths of quantized layers are multiples of 256.
TEXT = {"vocab_size": 576, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}  # fmt: skip
VL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VL_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
VL_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]}
VL_NAMES = {r"^(model\.)?language_model\.": "model.", r"^model\.visual\.": "visual."}


def merged(base, changes):
    both = {k: merged(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | both


def configs(family, tiny=None):
    """By component: the published ones, with the changes in `tiny`."""
    return merged(json.loads((Path(__file__).parents[1] / "shapes" / f"{family}.json").read_text()), tiny or {})


def save(path, tensors, metadata=None):
    """A tensor on the meta device becomes a hole."""
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])))
    header, end = {"__metadata__": metadata or {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in tensors.items():
            if not tensor.is_meta and tensor.numel():
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        file.truncate(8 + len(text) + end)


def fingerprint(tensors):
    words = [*tensors, *(f"{name}:{'_'.join(map(str, t.shape))}" for name, t in tensors.items())]
    return hashlib.md5(",".join(sorted(words)).encode()).hexdigest()


def publish(folder, name, tensors, metadata=None):
    """A full-size file must have the names and shapes of the published one, where those are known."""
    save(path := folder / f"{name}.safetensors", tensors, metadata)
    if name in FINGERPRINTS and any(tensor.is_meta for tensor in tensors.values()):
        assert fingerprint(tensors) == FINGERPRINTS[name], name
    return path


def write_component(folder, config, hollow):
    """Returns its entry in model_index.json, and its tensors."""
    name = config.get("_class_name") or config["architectures"][0]
    library = "transformers" if "architectures" in config else "diffusers" if hasattr(diffusers, name) else "ltx2"
    cls = getattr({"transformers": transformers, "diffusers": diffusers, "ltx2": ltx2}[library], name)
    with init_empty_weights() if hollow else torch.no_grad():
        if library == "transformers":
            model = cls(cls.config_class.from_dict(config | {"dtype": "bfloat16"}))
            model.config.save_pretrained(folder)
        else:
            model = cls.from_config(config)
            model.save_config(folder)
    if not hollow and library != "transformers" and not re.search("Audio|Vocoder", name):
        for key, tensor in model.named_parameters():  # or the blocks would barely reach the output
            if tensor.dim() > 1 and key.endswith("weight"):
                torch.nn.init.normal_(tensor, std=1 / tensor[0].numel() ** 0.5)
            elif key.endswith(("scale1", "scale2")):
                torch.nn.init.constant_(tensor, 0.5)
    tied = getattr(model, "all_tied_weights_keys", {})
    state = {k: t.to("meta") if hollow else t for k, t in model.state_dict().items() if k not in tied}
    state = {k: t.bfloat16() if t.is_floating_point() else t for k, t in state.items()}
    save(folder / ("model.safetensors" if library == "transformers" else "diffusion_pytorch_model.safetensors"), state)
    return [library, name], state


def write_pipeline(folder, family, tiny, class_name, others, **settings):
    """With no `tiny` changes to its configs, it has the published sizes, and its files are hollow."""
    torch.manual_seed(0)
    index, states = {"_class_name": class_name, "_diffusers_version": "0.40.0", **settings}, {}
    for name, config in configs(family, tiny).items():
        entry, states[name] = write_component(folder / name, config, hollow=not tiny)
        if name not in ("latent_upsampler", "diffusion_decoder"):  # these have folders, and pipelines of their own
            index[name] = entry
    for name, part in others.items():
        part.save_pretrained(folder / name)
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index, indent=1))
    return states


def qwen_tokenizer():
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    tokenizer.bos_token = tokens[0]  # vLLM-Omni's LTX wants one
    tokenizer.add_special_tokens({"additional_special_tokens": VL_TOKENS})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return tokenizer


def renamed(state, rules):
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


MARKERS = {
    "convrot": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    "int8": {"format": "int8_tensorwise"},
    "fp8": {"format": "float8_e4m3fn"},
    "nvfp4": {"format": "nvfp4", "full_precision_matrix_mult": True},
}


def encoded(weight, kind):
    """The tensors of one quantized weight, by the ending that each adds to its name."""
    rows, columns = weight.shape
    if weight.is_meta:
        hole = lambda dtype, *shape: torch.empty(shape, dtype=dtype, device="meta")  # noqa: E731
        if kind == "nvfp4":
            scales = hole(torch.float8_e4m3fn, -(-rows // 128) * 128, -(-columns // 64) * 4)
            return {"": hole(torch.uint8, rows, columns // 2), "_scale": scales, "_scale_2": hole(torch.float32)}
        if kind == "fp8":
            return {"": hole(torch.float8_e4m3fn, rows, columns), "_scale": hole(torch.float32)}
        return {"": hole(torch.int8, rows, columns), "_scale": hole(torch.float32, rows, 1)}
    from comfy_kitchen import tensor as kitchen

    layout = {"fp8": kitchen.TensorCoreFP8Layout, "nvfp4": kitchen.TensorCoreNVFP4Layout}.get(kind)
    options = {} if layout else {"per_channel": True, "convrot": kind == "convrot" and columns % 256 == 0}
    layout = layout or kitchen.TensorWiseINT8Layout
    return layout.state_dict_tensors(*layout.quantize(weight.float(), **options))


def quantized(state, pattern, kind, old=False):
    """`old` is the FP8 layout of 2025, with `scale_weight` and one marker for the file."""
    tensors = dict(state)
    for name, weight in state.items():
        if weight.dim() == 2 and name.endswith(".weight") and re.search(pattern, name):
            layer, parts = name.removesuffix(".weight"), encoded(weight, kind)
            if old:
                tensors |= {name: parts[""], f"{layer}.scale_weight": parts["_scale"]}
                tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
            else:
                tensors |= {name + ending: part for ending, part in parts.items()}
                marker = MARKERS[kind]
                if kind == "convrot" and weight.shape[1] % 256:  # H3's whole AdaLN, and narrow layers of tiny models
                    marker = marker | {"convrot_groupsize": 64} if weight.is_meta else MARKERS["int8"]
                tensors[f"{layer}.comfy_quant"] = as_bytes(marker)
    return tensors


def lora(state, pattern, rank, sides=("lora_A", "lora_B"), alpha=True):
    tensors = {}
    for name, weight in state.items():
        if weight.dim() == 2 and name.endswith(".weight") and re.search(pattern, name):
            layer, own = "diffusion_model." + name.removesuffix(".weight"), rank * (3 if "qkv_proj" in name else 1)
            for side, shape in zip(sides, [(own, weight.shape[1]), (len(weight), own)], strict=True):
                tensors[f"{layer}.{side}.weight"] = (torch.randn(shape, device=weight.device) * 0.05).bfloat16()
            if alpha:
                tensors[f"{layer}.alpha"] = torch.tensor(own / 2)
    return tensors


def fused_qkv(state, whole, head=None):
    """With `head`, rows go q, k, v within each head of that width. Without, all of q comes first."""
    state = dict(state)
    for name in [name for name in state if ".attn.to_q." in name]:
        parts = [state.pop(name.replace(".to_q.", f".to_{part}.")) for part in "qkv"]
        rows = torch.stack([p.unflatten(0, (-1, head)) for p in parts], 1).flatten(0, 2) if head else torch.cat(parts)
        state[name.replace("to_q", whole)] = rows
    return state


def gate_first(state):
    return {n: torch.cat(t.chunk(2)[::-1]) if ".ff.net.0.proj." in n else t for n, t in state.items()}
