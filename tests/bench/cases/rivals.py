"""What cases of several topics say of their rivals."""

FLOAT = "safetensors + .float()"
RUNAI = "Run:ai's streamer"


def of_limit(model: str, target: float) -> float | None:
    """A target against a limit that only moves bytes.

    The model "small" has none, because its time goes to each tensor and not to each byte.
    """
    return None if model == "small" else target
