"""Finds what only the garbage collector can free. While it frees a large object, every stream waits."""

import contextlib
import gc


@contextlib.contextmanager
def garbage_types():
    """Yields a set, which at the end has the names of the types that were left in cycles."""
    names = set()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield names
        gc.collect()
        names.update(type(each).__name__ for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
