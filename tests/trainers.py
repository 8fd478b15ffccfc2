"""Random adapters as their trainers store them, each with the weight that it must give, by plain arithmetic.

Each takes a weight and a function from a rank to alpha's scale. It gives the tensors by their endings, and the change.
"""

import json
import math

import torch
from safetensors.torch import save_file

RANK = 4


def noise(*shape):
    return torch.randn(*shape).half().float()


def sized(tensors, change, weight):
    """Scales the first tensor so that the change is a third of the weight."""
    factor = float(weight.norm() / change.norm() / 3)
    first = next(iter(tensors))
    return tensors | {first: tensors[first] * factor}, change.reshape(weight.shape) * factor


def low_rank(rows, inputs, kernel, tucker):
    """The left half, the right half, the core or None, and their product as a matrix."""
    up = noise(rows, RANK)
    if not (tucker and kernel):
        down = noise(RANK, inputs, *kernel)
        return up, down, None, up @ down.flatten(1)
    down, core = noise(RANK, inputs), noise(RANK, RANK, *kernel)
    return up, down, core, torch.einsum("oa,ab...,bi->oi...", up, core, down).flatten(1)


def lora(weight, scale, endings=("lora_up.weight", "lora_down.weight"), tucker=False):
    rows, inputs, *kernel = weight.shape
    up, down, core, product = low_rank(rows, inputs, kernel, tucker)
    ones = [1] * len(kernel)
    tensors = {endings[0]: up.view(rows, RANK, *ones), endings[1]: down}
    if core is not None:
        tensors |= {endings[1]: down.view(RANK, inputs, *ones), "lora_mid.weight": core}
    return sized(tensors, scale(RANK) * product, weight)


def peft_lora(weight, scale):
    return lora(weight, scale, ("lora_B.weight", "lora_A.weight"))


def named_lora(weight, scale):
    return lora(weight, scale, ("lora_B.default.weight", "lora_A.default.weight"))


def tucker_lora(weight, scale):
    return lora(weight, scale, tucker=True)


def difference(weight, scale):
    values = noise(*weight.shape)
    return sized({"diff": values}, values, weight)


def halves(name, core_name, rows, inputs, kernel, tucker):
    up, down, core, product = low_rank(rows, inputs, kernel, tucker)
    if core is None:
        return {f"{name}_a": up, f"{name}_b": down.flatten(1)}, product
    return {f"{name}_a": up.T, f"{name}_b": down, core_name: core}, product


def loha(weight, scale, tucker=False):
    rows, inputs, *kernel = weight.shape
    first, left = halves("hada_w1", "hada_t1", rows, inputs, kernel, tucker)
    second, right = halves("hada_w2", "hada_t2", rows, inputs, kernel, tucker)
    return sized(first | second, scale(RANK) * left * right, weight)


def tucker_loha(weight, scale):
    return loha(weight, scale, tucker=True)


def lokr(weight, scale, factored=(), tucker=False):
    rows, inputs, *kernel = weight.shape
    a, b = math.gcd(rows, 4), math.gcd(inputs, 2)
    left, right = noise(a, b), noise(rows // a, inputs // b, *kernel)
    first, second = {"lokr_w1": left}, {"lokr_w2": right}
    if 1 in factored:
        first, left = halves("lokr_w1", None, a, b, [], False)
    if 2 in factored:
        second, right = halves("lokr_w2", "lokr_t2", rows // a, inputs // b, kernel, tucker)
    product = torch.kron(left, right.flatten(1).contiguous())
    return sized(first | second, (scale(RANK) if factored else 1) * product, weight)


def factored_lokr(weight, scale):
    return lokr(weight, scale, factored=(1, 2))


def tucker_lokr(weight, scale):
    return lokr(weight, scale, factored=(2,), tucker=True)


def dora(weight, scale, inner=lora, kept=1, ending="dora_scale"):
    """`kept` is the dimension that has a length for each index."""
    tensors, change = inner(weight, scale)
    now = (weight + change).square().sum([dim for dim in range(weight.dim()) if dim != kept], keepdim=True).sqrt()
    lengths = now * (1 + 0.2 * noise(*now.shape))
    stored = lengths if ending == "dora_scale" else lengths.flatten()
    return tensors | {ending: stored}, (weight + change) * lengths / now - weight


def peft_dora(weight, scale):
    return dora(weight, scale, peft_lora, 0, "lora_magnitude_vector")


def lokr_dora(weight, scale):
    return dora(weight, scale, factored_lokr, 0)


ADAPTERS = [
    lora, peft_lora, named_lora, tucker_lora, difference, loha, tucker_loha, lokr, factored_lokr, tucker_lokr, dora,
    peft_dora, lokr_dora,
]  # fmt: skip


def key_of(prefix, layer):
    return prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)


def adapt(state, layers, adapter, prefix, alpha=None, strength=1.0):
    """Changes these layers of `state`, and gives the file's tensors."""
    tensors = {}
    for layer in layers:
        own, change = adapter(state[f"{layer}.weight"].float(), lambda rank: (alpha or rank) / rank)
        state[f"{layer}.weight"] = state[f"{layer}.weight"] + strength * change
        own |= {"alpha": torch.tensor(alpha)} if alpha else {}
        tensors |= {f"{key_of(prefix, layer)}.{ending}": tensor for ending, tensor in own.items()}
    return tensors


def write(path, tensors, settings=None, **header):
    header |= {"lora_adapter_metadata": json.dumps(settings)} if settings else {}
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, header)
    return str(path)
