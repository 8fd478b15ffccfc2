"""The kernels that call vLLM, one to a file. vLLM itself is imported only when one of them runs."""

from lowvram_init.system.registry import import_members

import_members(__name__)
