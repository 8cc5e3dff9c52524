"""Has the daemon do what a library's dequantiser is asked to do to deferred tensors.

The library decides what is right. It decodes the first weight of each kind itself, and the daemon
takes over the rest of that kind only if it has come to the same values.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._checkpoint import Checkpoint, QuantisedWeight
from ._deferred import Deferred, Recorder
from ._plans import CAST_TARGETS, Plan

Roundings = tuple[torch.dtype, ...]


class Dequantiser:
    """For one load."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._by_codes: dict[Checkpoint, dict[str, QuantisedWeight]] = {}
        self._roundings: dict[Hashable, Roundings | None] = {}

    def decode(self, real: Callable[[Any], Any], inputs: Any, kind: Hashable) -> Any:
        """`real(inputs)`, which is a tensor.

        Args:
            inputs: The tensors of one weight, in any lists and dicts.
            kind: All that `real` depends on, but for those.
        """
        tensors = tree_leaves(inputs)
        if not all(isinstance(each, Deferred) and each._plan.can_go_on for each in tensors):
            return real(inputs)
        plans = [each._plan for each in tensors]
        if (weight := self._weight_of(plans)) is None:
            return real(inputs)
        recorded = tree_map_only(Deferred, lambda each: each._plan, inputs)

        def by_library() -> Any:
            return real(tree_map_only(Plan, self._recorder.compute, recorded))

        def by_daemon(roundings: Roundings) -> Deferred:
            return self._recorder.decoded(plans[0], weight, roundings, by_library)

        kind = (kind, weight.shape, *((plan.shape, plan.dtype) for plan in plans))
        if kind in self._roundings:
            roundings = self._roundings[kind]
            return real(inputs) if roundings is None else by_daemon(roundings)
        theirs = real(inputs)
        if tuple(theirs.shape) != weight.shape or theirs.dtype not in CAST_TARGETS:
            return theirs
        if not theirs.any():  # Zeros would prove nothing.
            return theirs
        self._roundings[kind] = None
        for first in dict.fromkeys((theirs.dtype, torch.bfloat16, torch.float16)):
            if torch.equal(by_daemon(roundings := (first, theirs.dtype)), theirs):
                self._roundings[kind] = roundings
                return by_daemon(roundings)
        return theirs

    def _weight_of(self, plans: list[Plan]) -> QuantisedWeight | None:
        """The weight whose parts these are, with nothing done to them but casts."""
        steps = [step for plan in plans for step in plan.derived.steps if step[0] != "cast"]
        checkpoints = {plan.checkpoint for plan in plans}
        if len(checkpoints) != 1 or len(steps) != len(plans) or self._recorder.failure:
            return None
        checkpoint = checkpoints.pop()
        if checkpoint not in self._by_codes:
            weights = [each for each in checkpoint.quantised() if each.refusal is None]
            self._by_codes[checkpoint] = {each.parts[0]: each for each in weights}
        names = {str(name) for _, name in steps}
        found = [self._by_codes[checkpoint].get(name) for name in names]
        return next((each for each in found if each and names.issuperset(each.parts)), None)
