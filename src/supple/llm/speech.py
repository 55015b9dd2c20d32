"""The tokens that open a Whisper transcript: the start, the language, the task, and that there are no timestamps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from supple.errors import SuppleValueError
from supple.llm.search import Prompt

LANGUAGE_CODES = "language_codes"
"""The key, among a model's defaults, of each language's code by its English name."""


def is_speech(defaults: Mapping[str, Any]) -> bool:
    return LANGUAGE_CODES in defaults


def opening(defaults: Mapping[str, Any], start: int, language: str | None, task: str | None) -> Prompt:
    """Without a language, the model chooses one."""
    languages, tasks = defaults.get("lang_to_id") or {}, defaults.get("task_to_id") or {}
    if (language or task) and not (languages and defaults.get("is_multilingual", True)):
        raise SuppleValueError("this model knows only one language and task: pass neither")
    if task and task not in tasks:
        raise SuppleValueError(f"task must be {' or '.join(map(repr, tasks))}, not {task!r}")
    forced: list[int | None] = []
    if language:
        name = language.lower()
        token = name if name in languages else f"<|{defaults[LANGUAGE_CODES].get(name, name)}|>"
        if token not in languages:
            raise SuppleValueError(f"the model does not know the language {language!r}: give a code such as 'en'")
        forced = [languages[token], tasks.get(task or "transcribe")]
    elif task:
        forced = [None, tasks[task]]
    else:
        forced = [token for _, token in defaults.get("forced_decoder_ids") or ()]
    is_open = bool(languages) and (not forced or forced[0] is None)
    rest = [token for token in forced if token is not None]
    if (plain := defaults.get("no_timestamps_token_id")) is not None and rest[-1:] != [plain]:
        rest.append(plain)
    return Prompt([start], None, sorted(languages.values()), rest) if is_open else Prompt([start, *rest])
