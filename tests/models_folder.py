"""A tiny ComfyUI folder for one family, with the files that it needs among others that it must not take."""

import contextlib
import shutil
from pathlib import Path
from typing import NamedTuple

from original_names import to_original
from safetensors.torch import load_file, save_file

CLIP_L, T5, AE = "text_encoders/clip_l", "text_encoders/t5/t5xxl_fp16", "vae/ae"
# As ComfyUI's templates name them. The model's own file comes first.
FILES = {
    "flux": {"transformer": "unet/my tune", "text_encoder": CLIP_L, "text_encoder_2": T5, "vae": AE},
    "z-image": {"transformer": "diffusion_models/z/z_image_turbo_bf16", "text_encoder": "clip/qwen_3_4b", "vae": AE},
    "klein": {"transformer": "diffusion_models/flux-2-klein-4b", "text_encoder": "text_encoders/qwen_3_4b",
              "vae": "vae/flux2-vae"},
    "sd3": {"transformer": "checkpoints/sd3.5_large", "text_encoder": CLIP_L, "text_encoder_2": "text_encoders/clip_g",
            "text_encoder_3": T5, "vae": "vae/sd3_vae"},
    "qwen-image": {"transformer": "diffusion_models/qwen_image_bf16", "text_encoder": "text_encoders/qwen_2.5_vl_7b",
                   "vae": "vae/qwen_image_vae"},
    "wan": {"transformer": "diffusion_models/wan2.2_t2v_high_noise_14B_fp16",
            "transformer_2": "diffusion_models/wan2.2_t2v_low_noise_14B_fp16",
            "text_encoder": "text_encoders/umt5_xxl_fp16", "vae": "vae/wan_2.1_vae"},
    "ernie": {"transformer": "diffusion_models/ernie-image-turbo", "text_encoder": "text_encoders/ministral-3-3b",
              "vae": "vae/flux2-vae"},
    "qwen-image-2.1": {"transformer": "diffusion_models/qwen_image_2.1_bf16",
                       "text_encoder": "text_encoders/qwen3vl_8b_bf16", "vae": "vae/qwen_image_2.1_vae_bf16"},
}  # fmt: skip
# Published files of other models. Each gets the shapes of the real one here, and other values.
LOOK_ALIKES = {
    "text_encoders": ["clip_l_hidream", "byt5_small_glyphxl_fp16", "Qwen3-4B-Instruct-2507", "qwen_4b_ace15",
                      "qwen3vl_8b_joyimage_edit_int8_convrot", "Qwen3-VL-4B-Thinking", "flan-t5-xxl"],
    "vae": ["mage_flow_vae_bf16", "qwen_image_layered_vae", "wan_alpha_2.1_vae_alpha_channel", "taef1"],
}  # fmt: skip


class Folder(NamedTuple):
    root: Path  # ComfyUI's own
    files: dict[str, Path]  # by component
    base: Path  # It has configs and tokenizers, and no weights.
    original: Path

    @property
    def model(self):
        return next(iter(self.files.values()))

    @property
    def models(self):
        return self.root / "models"


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


def negated(source, path):
    return save(path, {name: -t if t.dim() > 1 else t for name, t in load_file(source).items()})


def weights_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def configs_of(original, folder):
    return shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))


def add_other_files(folder):
    for kind in ("checkpoints", "diffusion_models", "text_encoders", "vae", "loras"):
        (folder.models / kind).mkdir(parents=True, exist_ok=True)
        (folder.models / kind / f"put_{kind}_here").touch()
    parts = {name: file for name, file in folder.files.items() if file != folder.model}
    for kind, names in LOOK_ALIKES.items():
        real = [file for name, file in parts.items() if name.startswith(kind[:4])]
        for number, name in enumerate(names if real else ()):
            negated(real[number % len(real)], folder.models / kind / f"{name}.safetensors")
    return folder


def write(family, original, out):
    root = out / "My ComfyUI"
    files = {}
    for name, path in FILES[family].items():
        state = weights_in(original / name)
        state = to_original(family, state) if name.startswith("transformer") else state
        files[name] = save(root / "models" / f"{path}.safetensors", state)
    return add_other_files(Folder(root, files, configs_of(original, out / "base"), original))


def state_of(root):
    """A read leaves all of this as it is."""
    paths = [root, *root.rglob("*")]
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in paths}


@contextlib.contextmanager
def read_only(root):
    """Permissions do not bind root, so it also checks that nothing was written."""
    paths = [path for path in (root, *root.rglob("*")) if not path.is_symlink()]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = state_of(root)
    try:
        yield
        assert state_of(root) == before
    finally:
        for path in paths:
            path.chmod(0o755 if path.is_dir() else 0o644)
