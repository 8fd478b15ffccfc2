"""Map a file so that cutting it short is an error, and not the end of the process.

Touching a mapped page past a file's end raises SIGBUS on the thread that computes. The handler here puts zeros in place
of that whole mapping and marks it as lost, so the computation ends, and its owner raises before the result is used.
"""

import contextlib
import ctypes
import functools
import mmap
import signal
import weakref

_MAP_FIXED, _MAP_NORESERVE, _SA_SIGINFO = 0x10, 0x4000, 4
_mappings: "weakref.WeakSet[Mapping]" = weakref.WeakSet()


class Mapping(mmap.mmap):
    """A file's own pages, which the system can reclaim. Writes never reach the file."""

    address: int
    is_lost = False


def map_file(descriptor: int) -> Mapping:
    # With swap space reserved, a file larger than the host would be refused.
    mapping = Mapping(descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    mapping.address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    with contextlib.suppress(OSError):  # where it works, page faults then read megabytes at a time
        mapping.madvise(mmap.MADV_HUGEPAGE)
    _mappings.add(mapping)
    _install_handler()
    return mapping


class _SignalInfo(ctypes.Structure):
    """The start of Linux's `siginfo_t`."""

    _fields_ = (("numbers", ctypes.c_int * 3), ("address", ctypes.c_void_p))


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


@functools.cache  # the cache also keeps the handler alive
def _install_handler() -> object:
    """Python's own handlers run only between bytecodes, and the faulting instruction would be repeated for ever."""
    libc, earlier = ctypes.CDLL(None), _Action()

    def handle(number: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
        address = info.contents.address or 0
        for mapping in list(_mappings):
            if mapping.address <= address < mapping.address + len(mapping):
                mapping.is_lost = True
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
                where, size = ctypes.c_void_p(mapping.address), ctypes.c_size_t(len(mapping))
                if libc.mmap(where, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != -1:
                    return
        # The signal is not ours, so whoever handled it before gets it.
        libc.sigaction(signal.SIGBUS, ctypes.byref(earlier), None)
        signal.raise_signal(signal.SIGBUS)

    handler = _Handler(handle)
    action = _Action(handler=ctypes.cast(handler, ctypes.c_void_p), flags=_SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(earlier))
    return handler
