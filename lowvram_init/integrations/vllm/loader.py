"""The loader for language models: vLLM's own quantization and kernels, behind our checked and ordered reading."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

if TYPE_CHECKING:
    from torch import Tensor, nn

    from lowvram_init.checkpoint.stored import StoredTensor


class LowVramLoader(DefaultModelLoader):
    """vLLM's default loader, with the reading replaced."""

    # This module is imported by every vLLM process, so the rest of the package is imported where it is used.
    counter_before_loading_weights: float

    def download_model(self, model_config: Any) -> None:
        self._open(self.Source(model_config.model, model_config.revision))

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        from lowvram_init.integrations.vllm.watch import Watch

        self._watch = Watch(model, model_config)
        self._readers = contextlib.ExitStack()
        started = time.perf_counter()
        with self._readers, self._watch.watching():
            super().load_weights(model, model_config)
        self._watch.summarize(time.perf_counter() - started)

    def _open(self, source: Any) -> list[StoredTensor]:
        from lowvram_init.checkpoint import foreign, shards
        from lowvram_init.checkpoint.repository import Repository
        from lowvram_init.checkpoint.sources import exported
        from lowvram_init.errors import UnsupportedError

        repository = Repository(source.model_or_path, source.revision, self.load_config.download_dir)
        subfolder, patterns = source.subfolder or "", source.allow_patterns_overrides
        if exported.WEIGHTS in repository.names(subfolder):
            raise UnsupportedError(f"{repository.name} is an export, which plain vLLM cannot run. Serve the original.")
        # vLLM's own methods read quantized checkpoints. With none chosen, scales would be dropped.
        quantized = not hasattr(self, "_watch") or self._watch.expects_quantized_checkpoint
        found = shards.read_headers(repository, subfolder, patterns=patterns).tensors
        if not quantized:
            if (config := repository.folder / subfolder / "config.json").exists():
                foreign.refuse_quantized_config(config, repository.read_json(config).get("quantization_config"))
            foreign.refuse_quantized_tensors(found)
        for tensor in found.values():
            tensor.file.fetch()
        return list(found.values())

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        from vllm.model_executor.model_loader.weight_utils import should_skip_weight

        tensors = [t for t in self._open(source) if not should_skip_weight(t.name, self.local_expert_ids)]
        if self.counter_before_loading_weights == 0.0:
            self.counter_before_loading_weights = time.perf_counter()
        reading = self._read(tensors, source.prefix)
        if hasattr(self, "_readers"):
            self._readers.callback(reading.close)  # an error in the model must not leave the thread waiting
        return reading

    def _read(self, tensors: list[StoredTensor], prefix: str) -> Generator[tuple[str, Tensor], None, None]:
        """In file order, with one tensor read ahead: at most three are in memory."""
        from lowvram_init.checkpoint.files import close_idle_files
        from lowvram_init.model.checkpoints import non_finite
        from lowvram_init.quant.formats.base import all_finite
        from lowvram_init.system.log import ByteProgress

        def read(tensor: StoredTensor) -> Tensor:
            values = tensor.read()
            wide = values.is_floating_point() and values.element_size() > 1
            # Some checkpoints store masks and bounds with infinities in them, but never under these names.
            if wide and tensor.name.endswith(("weight", "bias", "scale")) and not all_finite(values):
                raise non_finite(tensor, tensor.name, values.dtype)
            return values

        total = sum(tensor.nbytes for tensor in tensors)
        with (
            contextlib.ExitStack() as cleanup,
            ThreadPoolExecutor(1, "lowvram-read") as ahead,
            ByteProgress(total) as progress,
        ):
            cleanup.callback(close_idle_files)
            coming = [ahead.submit(read, tensor) for tensor in tensors[:1]]
            for index, tensor in enumerate(tensors):
                values = coming.pop().result()
                coming += [ahead.submit(read, following) for following in tensors[index + 1 : index + 2]]
                if hasattr(self, "_watch"):
                    self._watch.reading(tensor)
                yield prefix + tensor.name, values
                progress.update(tensor.nbytes)
            if hasattr(self, "_watch"):
                self._watch.reading(None)
