"""Lists of names in messages."""

from collections.abc import Iterable


def some(names: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    shown, listed = 8, list(names)
    more = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + more or "none"
