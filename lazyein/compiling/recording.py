"""One trace of a function: its graph, and what must hold for that graph to be the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lazyein._options import current_options
from lazyein._torch import pytree, set_grad_enabled
from lazyein.compiling.arguments import kind_of
from lazyein.compiling.bindings import Checker
from lazyein.compiling.bytecode import noting_calls
from lazyein.compiling.captured_state import CapturedState
from lazyein.compiling.recorder import Recorder, is_plain
from lazyein.errors import TraceError
from lazyein.shapes.env import ShapeEnv

Replay = Callable[[Sequence[Tensor]], Any]


class Recording:
    """Making one runs `function` once, on tensors without data that have symbolic sizes.

    Args:
        function: It takes a list of tensors.
        roots: The objects through which it can reach other tensors.
        may_change_state: Whether it may change what it reads, as when it fills a cache. The trace then serves one call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Sequence[Tensor],
        names: Sequence[str],
        roots: Sequence[Any],
        may_change_state: bool,
    ) -> None:
        env = ShapeEnv()
        recorder = Recorder(env)
        blanks = [recorder.argument(place, *pair) for place, pair in enumerate(zip(examples, names, strict=True))]
        if (before := CapturedState(*roots)).sets_a_seed():
            raise TraceError("it sets a random seed, which a recording would leave out. Set it outside.")
        read = CapturedState(*roots, with_writes=False)
        try:
            with noting_calls() as called:
                self.structure = recorder.record(lambda: function(blanks))
        finally:
            after = _state_after(before, roots, called)
        self.is_reusable = all(binding.holds() for binding in read.bindings)
        if not (self.is_reusable or may_change_state):
            before.restore()
            raise TraceError("it changes Python state that it also reads. Keep that in a tensor, or outside.")
        self.is_single = self.structure.is_leaf()
        self.forward = fx.GraphModule(torch.nn.Module(), recorder.graph).forward
        self.captured, self.sizes, self.calls = recorder.captured, recorder.sizes, recorder.calls
        self.accepts, self.sizes_for = env._checker(), env._calculator(self.sizes)
        self.guards, self.options = env.guards, current_options()
        self.bindings = after.without_writes(before)
        self.counts, self._still_hold = after.counts, Checker(self.bindings).still_hold
        # A tensor may be there for its shape alone, and so be in no call of the graph.
        tensors = [*(x for x in self.captured if isinstance(x, Tensor)), *filter(is_plain, after.tensors())]
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._kinds = [kind_of(tensor) for tensor in self._tensors]

    def is_current(self) -> bool:
        """Whether the function would still reach the same things. The values of tensors may have changed."""
        return self._still_hold() and [*map(kind_of, self._tensors)] == self._kinds

    def replay_for(self, tensors: Sequence[Tensor]) -> Replay:
        """The function for tensors of exactly these kinds."""
        forward, captured, sizes = self.forward, self.captured, self.sizes_for(*tensors)
        steps = [call.at(self.sizes, sizes) for call, _ in self.calls]
        structure, is_single, grad_mode = self.structure, self.is_single, torch.is_grad_enabled()

        def replay(arguments: Sequence[Tensor]) -> Any:
            try:
                leaves = forward(arguments, captured, sizes, steps)
            finally:
                set_grad_enabled(grad_mode)
            return leaves[0] if is_single else pytree.tree_unflatten(leaves, structure)

        return replay


def _state_after(before: CapturedState, roots: Sequence[Any], called: set[int]) -> CapturedState:
    """The state that a trace has left. If that cannot be kept, the earlier one is put back."""
    try:
        if (after := CapturedState(*roots, called=called)).holds_blanks():
            raise TraceError("it stores a tensor that it computes, which a recording would leave out. Return it.")
    except TraceError:
        before.restore()
        raise
    return after
