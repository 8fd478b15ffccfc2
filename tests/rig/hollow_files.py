"""Full-size ComfyUI and GGUF files of Qwen-Image-2.1, sparse and all zeros, beside a base folder with no such weights.

python hollow_files.py FULL_SIZE_FOLDER OUT
"""

import json
import math
import re
import shutil
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors import safe_open

sys.path.insert(0, str(Path(__file__).parents[1]))

from makers import llama_cpp_name, vision_tower_as_mmproj
from original_names import to_original

ITEM_BYTES = {"BF16": 2, "F32": 4, "I8": 1, "F8_E4M3": 1}


def skeleton(folder):
    state = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            state |= {name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names}
    return state


def is_quantized(name, tensor):
    in_block = re.match(r"transformer_blocks|model\.(language_model\.)?layers", name)
    return bool(in_block) and tensor.dim() == 2


def write_comfy(path, state, config):
    entries, layers = {}, {}
    for name, tensor in state.items():
        if not is_quantized(name, tensor):
            entries[name] = ("BF16", list(tensor.shape))
            continue
        rows, columns = tensor.shape
        layers[name.removesuffix(".weight")] = config
        if config["format"] == "int8_tensorwise":
            entries |= {name: ("I8", [rows, columns]), f"{name}_scale": ("F32", [rows, 1])}
        else:
            entries |= {name: ("I8", [rows, columns // 2]), f"{name}_s_rel": ("F8_E4M3", [rows, columns // 16])}
            entries[f"{name}_s_channel"] = ("F32", [rows])
    header, end = {"__metadata__": {"_quantization_metadata": json.dumps({"layers": layers})}}, 0
    for name, (dtype, shape) in sorted(entries.items(), key=lambda entry: (-ITEM_BYTES[entry[1][0]], entry[0])):
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def write_gguf(path, state, type_of, vocabulary=0):
    writer, size = gguf.GGUFWriter(path, "hollow"), 0
    if vocabulary:
        writer.add_token_list([f"token{number}" for number in range(vocabulary)])
    for name, tensor in state.items():
        qtype = gguf.GGMLQuantizationType[type_of(name) if tensor.dim() == 2 else "F32"]
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, qtype)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), qtype)
        size += writer.ggml_pad(math.prod(shape), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)


def main(full, out):
    dit, encoder = to_original("qwen-image-2.1", skeleton(full / "transformer")), skeleton(full / "text_encoder")
    out.mkdir(parents=True, exist_ok=True)
    write_comfy(out / "dit.safetensors", dit, {"format": "int8_tensorwise", "convrot": True})
    renamed = {name.replace("language_model.", ""): tensor for name, tensor in encoder.items()}
    write_comfy(out / "encoder.safetensors", renamed, {"format": "asym_w4a8_int8"})
    write_gguf(out / "dit.gguf", dit, lambda name: "Q4_K" if name.startswith("transformer_blocks") else "BF16")
    text = {llama_cpp_name(name): tensor for name, tensor in encoder.items() if "visual" not in name}
    write_gguf(
        out / "encoder.gguf", text, lambda n: "Q6_K" if re.search("attn_v|ffn_down|^output", n) else "Q4_K", 151936
    )
    write_gguf(out / "mmproj.gguf", vision_tower_as_mmproj(encoder, [8, 16, 24]), lambda name: "F16")
    shutil.copytree(full, out / "base", ignore=shutil.ignore_patterns("*.safetensors*"))
    for path in (full / "vae").glob("*.safetensors"):
        (out / "base/vae" / path.name).symlink_to(path.resolve())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
