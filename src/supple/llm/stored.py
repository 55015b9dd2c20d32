"""A compiled language model with its tokenizer, and how a saved file holds it: as an executable with a JSON note."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from supple.errors import UnsupportedError
from supple.llm.program import Layout, Traits
from supple.llm.text import Text
from supple.runtime.executable import Executable
from supple.runtime.saved import container, manifest


@dataclass
class Compiled:
    executable: Executable
    traits: Traits
    tokenizer: Text | Callable[[], Text | None] | None = None  # or what finds it, once it is needed

    def _found(self) -> Text | None:
        if callable(self.tokenizer):
            self.tokenizer = self.tokenizer()
        return self.tokenizer

    def text(self) -> Text:
        if (text := self._found()) is None:
            raise UnsupportedError(
                f"this {self.traits.name} came with no tokenizer: give Generator the name or the folder of a model "
                "that has one"
            )
        return text

    def saved(self) -> manifest.Saved:
        text = self._found()
        note = {"traits": asdict(self.traits), "text": text and asdict(text)}
        return replace(self.executable.saved(), generator=json.dumps(note).encode())

    def save(self, path: Path) -> None:
        manifest.write(path, self.saved())

    @staticmethod
    def of(executable: Executable, note: bytes) -> Compiled:
        try:
            read = json.loads(note)
            fields = read["traits"]
            for name in ("caches", "states", "source_caches"):
                fields[name] = [Layout(*layout) for layout in fields[name]]
            return Compiled(executable, Traits(**fields), read["text"] and Text(**read["text"]))
        except (ValueError, TypeError, KeyError) as error:
            raise container.damaged(f"its description of a generator is malformed: {error}") from None
