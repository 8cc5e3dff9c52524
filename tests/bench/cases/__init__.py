"""The rows of the table. Each case is a function that races some entrants on one model."""

from collections.abc import Callable

from ..stage import Stage
from . import cached, calls, crowds, decoding, footprint, libraries, storage

USUAL = ["real", "llama", "small"]
MIXTURES = ["mixtral", "qwen3_moe"]
OTHER_LIBRARIES = ["embedder", "reranker", "diffusers", "timm"]

Case = Callable[[Stage, str], None]

#: Each case, and the models that it runs on.
CASES: dict[Case, list[str]] = {
    cached.f32: [*USUAL, "sharded", "tenfold"],
    cached.together: USUAL,
    cached.stored: [*USUAL, "tenfold", "large"],
    cached.shards: [*USUAL, "tenfold"],
    cached.safe_open: ["small"],
    cached.others: ["real", "llama"],
    libraries.pretrained: ["real", *MIXTURES],
    libraries.state_dict: ["llama"],
    libraries.starting_together: MIXTURES,
    libraries.share: ["real", "llama"],
    libraries.shared_part: ["real", *MIXTURES, "two ranks", "merged LoRA", *OTHER_LIBRARIES],
    footprint.memory: USUAL,
    footprint.cold_memory: ["llama", "sharded"],
    storage.cold: [*USUAL, "sharded", "tenfold", "large"],
    storage.slow_disk: [*USUAL, "sharded"],
    storage.network: ["llama", "sharded"],
    storage.opening: ["scattered"],
    storage.hung: ["llama", "sharded"],
    calls.remote: [*USUAL, "tenfold"],
    calls.latency: ["small"],
    crowds.busy: ["crowd"],
    crowds.adoption: ["crowd"],
    crowds.idle: ["1,000 files"],
    decoding.formats: ["real"],
    decoding.quantised: ["real"],
    decoding.kernels: ["in cache", "out of cache"],
}
