"""Memory for a CPU cache, committed by a thread of its own before the blocks are needed."""

import contextlib
import ctypes
import mmap
import threading
import time
from collections.abc import Iterable

_MADV_POPULATE_WRITE = 23  # faults pages in and leaves their content alone, so it cannot race with a step
_HUGE_PAGE_BYTES = 2 << 20
# The thread shares the steps' cores, and a virtual machine may take milliseconds over a page.
_LEAST_SHARE_OF_A_CORE = 0.05

_madvise = ctypes.CDLL(None).madvise  # unlike mmap's method, it lets go of the GIL
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class DynamicMemory:
    """Memory that reads as zero until it is written. A step that gets ahead of the thread is only slower."""

    def __init__(self, size: int, regions: Iterable[tuple[int, int]]) -> None:
        """A region is the offset of a run of blocks, and the bytes from one block to the next."""
        self.buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.buffer.madvise(mmap.MADV_DONTDUMP)  # which also keeps the kernel from joining it to its neighbours
        with contextlib.suppress(OSError):  # a kernel without huge pages
            self.buffer.madvise(mmap.MADV_HUGEPAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        self._regions = set(regions)
        self._wanted = self._lead = self.committed_blocks = 0
        self._has_work = threading.Event()
        threading.Thread(target=self._keep_committing, name="commit-cache", daemon=True).start()

    def commit(self, blocks: int) -> None:
        """Asks for the first blocks of every region, without waiting. The first call sets the lead over the steps."""
        self._lead = self._lead or blocks
        if blocks > self._wanted:
            self._wanted = blocks
            self._has_work.set()

    def _keep_committing(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            wanted = self._wanted
            for offset, stride in self._regions:
                self._populate(offset + self.committed_blocks * stride, offset + wanted * stride)
            self.committed_blocks = wanted

    def _populate(self, start: int, end: int) -> None:
        # In pieces, since each call holds a lock that the step's own allocations need.
        for piece in range(start - start % mmap.PAGESIZE, end, _HUGE_PAGE_BYTES):
            began = time.thread_time()
            _madvise(self._address + piece, min(_HUGE_PAGE_BYTES, end - piece), _MADV_POPULATE_WRITE)
            lead_lost = min(1.0, (self._wanted - self.committed_blocks) / self._lead)
            share = max(_LEAST_SHARE_OF_A_CORE, lead_lost**2)  # it hurries only as the steps catch up
            time.sleep((time.thread_time() - began) * (1 / share - 1))
