"""Stands in for a model server: loads a checkpoint as f32, and holds it until it is stopped."""

import signal
import sys

import tensord


def main(checkpoint: str) -> None:
    weights = tensord.connect().open(checkpoint).load(dtype="f32")
    size = sum(tensor.nbytes for tensor in weights.values())
    print(f"holding {len(weights)} tensors, {size:,} bytes", flush=True)
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
