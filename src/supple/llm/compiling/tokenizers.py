"""Takes from a tokenizer of transformers what `llm.text` needs."""

from __future__ import annotations

from typing import Any

import transformers

from supple.llm.text import Text


def find_text(name: str, **options: Any) -> Text | None:
    """That of a hub name or a folder, if it has one that the `tokenizers` package can run."""
    try:
        tokenizer: Any = name and transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception:  # the hub's client and each tokenizer have their own
        return None
    # Where a folder has no tokenizer, transformers makes one that has only special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        return None
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return Text(tokenizer.backend_tokenizer.to_str(), template or None, dict(tokenizer.special_tokens_map))
