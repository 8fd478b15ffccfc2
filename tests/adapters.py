"""Random LoRAs and ControlNets for a saved pipeline, and ways to judge what they do."""

import diffusers
import torch
from safetensors.torch import load_file, save_file

DIT = "transformer/diffusion_pytorch_model.safetensors"
RANK = 4


def random_lora(file, endings, seed=0, strength=0.5):
    """The halves (down, up) for each layer of `file` with one of these endings, `strength` times the weight's size."""
    generator, halves = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(file).items()):
        if (layer := name.removesuffix(".weight")) != name and layer.endswith(tuple(endings)):
            down = torch.randn(RANK, weight.shape[1], generator=generator) / RANK**0.5
            up = torch.randn(weight.shape[0], RANK, generator=generator) * weight.float().std() * strength
            halves[layer] = down.bfloat16(), up.bfloat16()
    assert halves
    return halves


def in_peft_names(halves, prefix="transformer."):
    return {
        f"{prefix}{layer}.lora_{side}.weight": half.clone()
        for layer, pair in halves.items()
        for side, half in zip("AB", pair, strict=True)
    }


def with_alphas(halves, name):
    """As kohya's trainers write them. The alpha is half the rank, so the stored `up` is doubled."""
    tensors = {}
    for layer, (down, up) in halves.items():
        parts = {"lora_down.weight": down.clone(), "lora_up.weight": up * 2, "alpha": torch.tensor(RANK / 2)}
        tensors |= {f"{name(layer)}.{end}": tensor for end, tensor in parts.items()}
    return tensors


def written(path, tensors):
    save_file(tensors, path)
    return str(path)


def write_controlnet(folder):
    """A new one is all zeros at its outputs, and would do nothing."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    model = diffusers.FluxControlNetModel(num_layers=2, num_single_layers=2, **sizes)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


def fuse_with_diffusers(pipeline, *scaled):
    """`scaled` has pairs of a LoRA and its scale."""
    names = [f"lora{index}" for index in range(len(scaled))]
    for name, (lora, _) in zip(names, scaled, strict=True):
        pipeline.load_lora_weights(lora if isinstance(lora, dict) else load_file(lora), adapter_name=name)
    pipeline.set_adapters(names, [scale for _, scale in scaled])
    pipeline.fuse_lora(components=pipeline._lora_loadable_modules, adapter_names=names)
    pipeline.unload_lora_weights()
    return pipeline


def latents(pipeline, seed=0, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    usual = {"prompt": "a fox", "height": 32, "width": 32, "num_inference_steps": 1, "max_sequence_length": 8}
    arguments = usual | {"output_type": "latent", "generator": torch.Generator().manual_seed(seed)} | arguments
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return pipeline(**arguments, return_dict=False)[0].float().cpu()


def miss_of_the_move(got, got_before, expected, expected_before):
    """How far one change of an output is from another, as a share of it: 1 for a LoRA that is lost."""
    move = expected - expected_before
    assert move.norm() > 0.02 * expected.norm(), "the LoRA must matter"
    return ((got - got_before - move).norm() / move.norm()).item()
