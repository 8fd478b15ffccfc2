"""Let vLLM-Omni build a model on a machine with no card, which is enough to plan or export it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lowvram_init.system import host_memory


@contextlib.contextmanager
def cpu_as_platform() -> Iterator[None]:
    """Fill in what upstream's "unspecified" platform leaves out. Does nothing where there is a real one."""
    from vllm_omni.platforms import current_omni_platform as platform
    from vllm_omni.platforms.interface import UnspecifiedOmniPlatform

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    answers = {
        "dist_backend": "gloo",
        "device_name": "cpu",
        "get_device_count": lambda: 1,
        "get_free_memory": lambda device=None: host_memory.available(),
        "get_diffusion_attn_backend_cls": lambda *a, **k: "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend",
        "supports_torch_inductor": lambda: False,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), nothing),
    }
    filled = answers if isinstance(platform, UnspecifiedOmniPlatform) else {}
    vars(platform).update(filled)
    try:
        yield
    finally:
        for name in filled:
            del vars(platform)[name]
