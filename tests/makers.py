"""Quantized files, written by their makers' own libraries. Each writer gives the values that its library decodes."""

import functools
import json
import re

import gguf
import numpy as np
import torch
from comfy_kitchen.tensor import (
    AsymW4A8Int8Layout,
    TensorCoreFP8Layout,
    TensorCoreMXFP8Layout,
    TensorCoreNVFP4Layout,
    TensorWiseINT8Layout,
)
from safetensors.torch import save_file

# The layout, its arguments, and what ComfyUI records of them.
COMFY = {
    "fp8": (TensorCoreFP8Layout, {}, {"format": "float8_e4m3fn"}),
    "fp8-e5m2": (TensorCoreFP8Layout, {"dtype": torch.float8_e5m2}, {"format": "float8_e5m2"}),
    "int8-tensor": (TensorWiseINT8Layout, {}, {"format": "int8_tensorwise"}),
    "int8-rows": (TensorWiseINT8Layout, {"per_channel": True}, {"format": "int8_tensorwise", "per_row": True}),
    "int8-convrot": (
        TensorWiseINT8Layout, {"per_channel": True, "convrot": True}, {"format": "int8_tensorwise", "convrot": True},
    ),
    "int8-convrot-64": (
        TensorWiseINT8Layout, {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}},
    ),
    "w4a8": (AsymW4A8Int8Layout, {}, {"format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": 256}),
    "w4a8-uniform": (
        AsymW4A8Int8Layout, {"codebook": False, "group_size": 32, "convrot_groupsize": 64},
        {"format": "asym_w4a8_int8", "group_size": 32, "convrot_groupsize": 64},
    ),
    "w6a8": (AsymW4A8Int8Layout, {"bits": 6, "scale_search": False}, {"format": "w6a8_int8"}),
    "nvfp4": (TensorCoreNVFP4Layout, {}, {"format": "nvfp4"}),
    "mxfp8": (TensorCoreMXFP8Layout, {}, {"format": "mxfp8"}),
}  # fmt: skip
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "F16", "BF16"]
IQ_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
RARER_GGUF_TYPES = [*IQ_TYPES, "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]
_HALF_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "NVFP4": ()}
_HALF_OFFSETS |= dict.fromkeys(IQ_TYPES, (0,)) | {"IQ1_M": ()}
_name_map = functools.cache(gguf.get_tensor_name_map)  # Building one takes a tenth of a second.


def json_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def in_turn(state, kinds, multiple=256):
    """A kind for each matrix whose rows are whole groups."""
    names = [
        name for name, t in state.items() if t.dim() == 2 and name.endswith(".weight") and t.shape[1] % multiple == 0
    ]
    return {name: kinds[index % len(kinds)] for index, name in enumerate(names)}


def write_comfy(path, state, kinds, prefix="", in_metadata=False):
    tensors, configs, values = dict(state), {}, dict(state)
    for name, kind in kinds.items():
        layout, arguments, configs[name.removesuffix(".weight")] = COMFY[kind]
        codes, params = layout.quantize(state[name].float(), **arguments)
        tensors |= {name + end: part for end, part in layout.state_dict_tensors(codes, params).items()}
        values[name] = layout.dequantize(codes, params)[: state[name].shape[0], : state[name].shape[1]]
    if not in_metadata:
        tensors |= {f"{layer}.comfy_quant": json_tensor(config) for layer, config in configs.items()}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": configs})}
    save_file({prefix + name: t.contiguous() for name, t in tensors.items()}, path, metadata if in_metadata else None)
    return values


def write_fp8(path, state, names, style):
    """With no library of their own: a cast, ComfyUI's older scaled files, and the folders' three kinds of scale."""
    tensors, values = dict(state), dict(state)
    for name in names:
        weight, layer = state[name].float(), name.removesuffix(".weight")
        scale = spread = torch.tensor(1.0) if style == "cast" else weight.abs().max() / 448
        if style == "rows":
            scale = spread = weight.abs().amax(1, keepdim=True) / 448
        if style == "tiles":
            scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
            spread = torch.kron(scale, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        values[name] = tensors[name].float() * spread
        if style == "old":
            tensors |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.ones(())}
            tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
        elif style != "cast":
            tensors[f"{layer}.weight_scale" + "_inv" * (style == "tiles")] = scale
    save_file(tensors, path)
    return values


def write_nf4(path, state, names, nested=True):
    from bitsandbytes import functional

    tensors, values = dict(state), dict(state)
    for name in names:
        tensors[name], quant_state = functional.quantize_4bit(
            state[name].float(), blocksize=64, quant_type="nf4", compress_statistics=nested
        )
        tensors |= {f"{name}.{key}": t.clone() for key, t in quant_state.as_dict(packed=True).items()}
        values[name] = functional.dequantize_4bit(tensors[name], quant_state).view(state[name].shape)
    save_file(tensors, path)
    return values


def gguf_blocks(weight, kind, rng):
    """`gguf` cannot make some types, so those are random blocks, with scales that give the weight's own spread."""
    qtype = gguf.GGMLQuantizationType[kind]
    if kind not in _HALF_OFFSETS:
        return gguf.quantize(weight.float().numpy(), qtype)
    weights, size = gguf.GGML_QUANT_SIZES[qtype]
    blocks = rng.integers(0, 256, (weight.numel() // weights, size), dtype=np.uint8)
    if kind == "NVFP4":
        blocks[:, :4] &= 15

    def set_scales(scale):
        for offset, factor in zip(_HALF_OFFSETS[kind], (1, {"Q2_K": 1.5, "Q4_K": 7.5}.get(kind, 15.5)), strict=False):
            blocks[:, offset : offset + 2] = np.array([scale * factor], np.float16).view(np.uint8)
        if kind == "IQ1_M":  # Four bits of its scale are on top of each of the last four words.
            nibbles = np.float16(scale).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4

    set_scales(1)
    set_scales(float(weight.float().std()) / gguf.dequantize(blocks, qtype).std())
    return blocks.reshape(weight.shape[0], -1)


def write_gguf(path, state, kinds, names=None, vocabulary=0, shapes=None):
    """`names` gives a tensor's name in the file.

    With "recorded" `shapes`, quantized tensors become rows of 256, as ComfyUI-GGUF stores a UNet's. With "squeezed"
    ones, leading dimensions of one are dropped, as by ggml's own tools.
    """
    writer, values, rng = gguf.GGUFWriter(path, "test"), dict(state), np.random.default_rng(0)
    if vocabulary:
        writer.add_token_list([f"token{number}" for number in range(vocabulary)])
        writer.add_token_types([1] * vocabulary)
    for name, tensor in state.items():
        qtype = gguf.GGMLQuantizationType[kinds.get(name, "F32")]
        is_recorded = shapes == "recorded" and name in kinds
        data = gguf_blocks(tensor.reshape(-1, 256) if is_recorded else tensor, qtype.name, rng)
        values[name] = torch.from_numpy(gguf.dequantize(data, qtype).astype(np.float32)).view(tensor.shape)
        merged = data.reshape(-1, *data.shape[2:]) if data.ndim == 5 else data
        while shapes == "squeezed" and merged.ndim > 1 and len(merged) == 1:
            merged = merged[0]
        if is_recorded:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
        writer.add_tensor(names(name) if names else name, merged, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def llama_cpp_name(name, architecture="qwen"):
    """By `gguf`'s own table, which llama.cpp's converter uses."""
    arch = gguf.MODEL_ARCH[{"qwen": "QWEN3", "t5": "T5ENCODER"}.get(architecture, architecture.upper())]
    plain = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", name).removeprefix("language_model.")
    return _name_map(arch, 40).get_name(plain, try_suffixes=(".weight", ".bias"))


def vision_tower_as_mmproj(state, deepstack=()):
    """A Qwen-VL's vision tensors as llama.cpp's converter splits and names them."""
    table, tensors = _name_map(gguf.MODEL_ARCH.MMPROJ, 40), {}
    for full, tensor in state.items():
        name = full.removeprefix("model.")
        if name == "visual.patch_embed.proj.weight":
            tensors |= {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
        elif ".qkv." in name and not deepstack:
            for part, third in zip("qkv", tensor.chunk(3), strict=True):
                tensors[table.get_name(name.replace("qkv", part), try_suffixes=(".weight", ".bias"))] = third
        elif found := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
            tensors[f"v.deepstack.{deepstack[int(found[1])]}.{found[2]}"] = tensor
        elif found := re.fullmatch(r"visual\.merger\.(linear_fc1|linear_fc2|norm)\.(.*)", name):
            tensors[{"linear_fc1": "mm.0.", "linear_fc2": "mm.2.", "norm": "v.post_ln."}[found[1]] + found[2]] = tensor
        elif name.startswith("visual."):
            tensors[table.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    return {name: tensor.contiguous() for name, tensor in tensors.items()}
