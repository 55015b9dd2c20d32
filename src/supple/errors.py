"""The errors and warnings that users see. Each error is a `SuppleError` and also the built-in that fits it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a user's program."""

    file: str
    line: int
    scope: str = ""
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", in {self.scope}" if self.scope else "")


class SuppleError(Exception):
    """The base of every error that a user can cause."""

    location: Location | None = None

    def at(self, location: Location | None) -> Self:
        """Records where the error arose, unless a closer place is already known."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        message = super().__str__()
        if self.location is None:
            return message
        return f"{message} ({self.location})" + (f"\n    {self.location.text}" if self.location.text else "")


class SuppleTypeError(SuppleError, TypeError):
    """A value of the wrong kind or dtype, or a wrong number of them."""


class SuppleValueError(SuppleError, ValueError):
    """A value of the right kind with a wrong rank, size, device or content."""


class SuppleIndexError(SuppleError, IndexError):
    """An index outside its axis."""


class SuppleZeroDivisionError(SuppleError, ZeroDivisionError):
    """An integer divided by zero."""


class SuppleMemoryError(SuppleError, MemoryError):
    """An allocation that cannot be made."""


class SuppleRecursionError(SuppleError, RecursionError):
    """A program that calls itself past the stated depth."""


class SuppleFileError(SuppleError, OSError):
    """A file that cannot be read or written."""

    @staticmethod
    def of(error: OSError, context: str) -> SuppleFileError:
        kind = SuppleFileNotFoundError if isinstance(error, FileNotFoundError) else SuppleFileError
        return kind(f"{context}: {error.strerror or error}")


class SuppleFileNotFoundError(SuppleFileError, FileNotFoundError):
    """A file or folder that is missing."""


class UnsupportedError(SuppleError, NotImplementedError):
    """A valid program that Supple cannot compile."""


class FallbackWarning(UserWarning):
    """Some operators of a graph run in PyTorch."""
