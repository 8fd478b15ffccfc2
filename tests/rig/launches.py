"""Count the kernels that eager code would launch on a card, and the bytes that they read and write."""

import contextlib
import dataclasses

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These only allocate or relabel memory, though their schemas do not call them views.
NO_KERNEL = {
    aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty, aten.new_empty_strided,
    aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.set_, aten.resize_, aten.record_stream,
}  # fmt: skip
# These write their first argument and never read it.
OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}


@dataclasses.dataclass
class Count:
    bytes: int = 0  # of each launch's inputs and outputs
    operators: list[str] = dataclasses.field(default_factory=list)  # one for each launch, such as "aten.mm"

    @property
    def launches(self):
        return len(self.operators)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _distinct_bytes(tensor):
    """A broadcast dimension is read from memory once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


class _Counting(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "aten" and torch.is_inference_mode_enabled():
            # In inference mode `to` and `linear` arrive whole, and only their parts show whether they launch.
            with self:
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        packet = operator.overloadpacket
        if operator.is_view or torch.Tag.inplace_view in operator.tags or packet in NO_KERNEL:
            return result
        outs = {argument.name for argument in operator._schema.arguments if argument.is_out}
        read = [args[1:] if packet in OVERWRITING else args, [kwargs[name] for name in kwargs.keys() - outs]]
        if tensors := _tensors([read, result]):
            self.count.operators.append(str(packet))
            self.count.bytes += sum(map(_distinct_bytes, tensors))
        return result


@contextlib.contextmanager
def counted():
    """Gives a `Count` of this thread's operators, on any device. Views and empty allocations are not launches.

    A custom operator is one launch, whatever it does inside. Compiled code cannot be counted this way.
    """
    count = Count()
    with _Counting(count):
        yield count
