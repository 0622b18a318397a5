"""What the user's functions do and which names they read, from their bytecode. Comments and layout leave no trace."""

import bisect
import dis
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from rollcast.checksums.files import digest

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_READS_ALL_ATTRIBUTES = {"vars", "__dict__", "asdict", "astuple", "model_dump"}


class Bytecode:
    """Gives functions' digests, and collects the facts of all that it has been given."""

    def __init__(self) -> None:
        self.words = set[str]()  # the names that are read, and the constant texts
        self.set_in_play = set[str]()  # the attributes that are set outside constructors
        self.imports = set[tuple[str, Path]]()  # each module with the folder of the function that imports it
        self._keys = defaultdict[str, set[str | None]](set)  # by a variable's name. None for any other use of it
        self._digests: dict[CodeType, str] = {}

    def keys_read_of(self, name: str) -> set[str | None] | None:
        """For a variable that is used only as in `name["key"]`."""
        return self._keys[name] if self._keys[name] and None not in self._keys[name] else None

    @property
    def names_what_it_reads(self) -> bool:
        return self.words.isdisjoint(_READS_ALL_ATTRIBUTES)

    def digest_of(self, code: CodeType) -> str:
        if code not in self._digests:
            instructions = [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")]
            self._note(code, instructions)
            self._digests[code] = digest(code.co_varnames, *self._plain(code, instructions))
        return self._digests[code]

    def _note(self, code: CodeType, instructions: list[dis.Instruction]) -> None:
        for place, each in enumerate(instructions):
            if each.opname in _LOADS:
                self.words.add(each.argval)
                key, then = [*instructions[place + 1 : place + 3], each, each][:2]
                is_by_key = (
                    key.opname == "LOAD_CONST" and isinstance(key.argval, str) and then.opname == "BINARY_SUBSCR"
                )
                self._keys[each.argval].add(key.argval if is_by_key else None)
            elif each.opname == "LOAD_CONST":
                self.words.update(part for part in _as_tuple(each.argval) if isinstance(part, str))
            elif each.opname == "STORE_ATTR" and code.co_name != "__init__":
                self.set_in_play.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                self.imports.add((each.argval, Path(code.co_filename).parent))

    def _plain(self, code: CodeType, instructions: list[dis.Instruction]) -> Iterator[tuple[str, Any]]:
        offsets = [each.offset for each in instructions]
        for each in instructions:
            if each.opcode in _JUMPS:
                yield each.opname, bisect.bisect_left(offsets, each.argval)
            elif each.opname == "KW_NAMES":
                yield each.opname, code.co_consts[each.arg or 0]
            elif isinstance(each.argval, CodeType):
                yield each.opname, self.digest_of(each.argval)
            else:
                yield each.opname, sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def constants(code: CodeType) -> Iterator[Any]:
    for each in code.co_consts:
        yield from constants(each) if isinstance(each, CodeType) else _as_tuple(each)
