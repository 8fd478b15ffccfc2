"""Python runs this at the start of each process that the tests make.

A quarter of its time would otherwise go to the garbage collector, which walks the libraries again and again.
"""

import gc
import sys
import traceback

USUAL_THRESHOLDS = gc.get_threshold()


def freeze_imports(phase, info):
    """It stops once our loader builds a model, since one that is frozen might never be freed."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    if "_build_deferred" in callers:
        stop_freezing()
    elif "_find_and_load" in callers:
        gc.freeze()


def stop_freezing():
    gc.callbacks.remove(freeze_imports)
    gc.set_threshold(*USUAL_THRESHOLDS)


gc.callbacks.append(freeze_imports)
gc.set_threshold(50_000)
