"""Which transport moves KV. UCX tells only by printing a table, when it first reads from a kind of peer."""

import re

PRINT_READ_PROTOCOLS = {"UCX_PROTO_INFO": "*ucp_get*"}

_TABLE_LINE = re.compile(r"\[[\d.]+\] (?P<thread>\[[^]]*\]) +(?:\+[-+]+\+|\|(?P<cells>.*)\|)\s*")
_SCOPE = re.compile(r"(self|intra-node|inter-node) cfg#")
_READ = re.compile(r"memory read by ucp_get\S* into (\S+) memory from (\S+)")


class Transports:
    def __init__(self) -> None:
        self.within = self.between = ""
        self._scopes: dict[str, str] = {}  # by rank: the scope of the table that it is printing
        self._has_read_device_memory = False
        self._is_wanted: dict[str, bool] = {}

    def take(self, line: str) -> bool:
        """Returns whether the line is part of a table."""
        found = _TABLE_LINE.fullmatch(line)
        if not (found and found["cells"]):
            return bool(found)
        thread, cells = found["thread"], [cell.strip() for cell in found["cells"].split("|")]
        if scope := _SCOPE.search(cells[0]):
            self._scopes[thread], self._is_wanted[thread] = scope[1], False
        elif read := _READ.search(cells[0]):
            # A GPU's reads may be staged through host memory, which then has tables of its own.
            on_device = "host" not in read.groups()
            self._has_read_device_memory |= on_device
            self._is_wanted[thread] = self._scopes.get(thread) != "self" and on_device == self._has_read_device_memory
        elif cells[0].endswith("..inf") and self._is_wanted.get(thread):  # the row for the largest messages
            name = f"{cells[-1]} ({cells[1]})"
            if self._scopes.get(thread) == "intra-node":
                self.within = name
            else:
                self.between = name
        return True
