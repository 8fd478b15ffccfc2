"""Python runs this at the start of each process that the tests make.

A quarter of its time would otherwise go to the garbage collector, which walks the libraries again and again.
"""

import gc
import sys
import traceback


def freeze_imports(phase, info):
    """It stops before our loader can build a model, since one that is frozen might never be freed."""
    if phase != "start" or "lowvram_init.model.assembly" in sys.modules:
        return
    if any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe())):
        gc.freeze()


gc.callbacks.append(freeze_imports)
