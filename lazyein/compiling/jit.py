"""A function that is traced once for all sizes."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lazyein._options import current_options
from lazyein._torch import count_function_modes, function_modes, is_autocast_on, is_transformed, pytree
from lazyein.compiling.arguments import Arguments, split
from lazyein.errors import TraceError
from lazyein.runtime.eager import entry_point
from lazyein.shapes.fakes import is_recorded
from lazyein.tracing.trace import current_trace

if TYPE_CHECKING:
    from lazyein.compiling.recording import Recording, Replay

# How many traces a function keeps, and for how many combinations of sizes it keeps their plans at hand.
MAX_TRACES, MAX_SIZES = 32, 128
# How many traces in a row may change the state that they read. A function that fills a cache has settled by then.
MAX_UNSETTLED = 2


class CacheInfo(NamedTuple):
    """Calls that reused a trace, and calls that did not."""

    hits: int
    misses: int


class Guards(list[str]):
    """Conditions, which print one to a line."""

    def __repr__(self) -> str:
        return "\n".join(self) or "no guards"


class Jitted:
    """What `le.jit` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._traces: list[tuple[Hashable, Recording]] = []
        self._replays: OrderedDict[Hashable, tuple[Recording, Replay]] = OrderedDict()
        self._untraceable: set[Hashable] = set()
        self._hits = self._misses = self._unsettled = 0
        self._lock = threading.RLock()
        # What the latest trace assumes of its arguments, besides that no other size is 0 or 1.
        self.guards = Guards()

        @wraps(function, updated=())
        def method(*args: Any, **kwargs: Any) -> Any:  # torch.compile needs a module's forward to be a function
            return self(*args, **kwargs)

        vars(method).update(cache_info=self.cache_info, guards=self.guards)
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from lazyein.compiling import dynamo

            return dynamo.call_in_graph(self, args, kwargs)
        return self._call(args, kwargs)

    @entry_point
    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = None if _is_being_traced() else split(args, kwargs)
        if arguments is None:
            return self._function(*args, **kwargs)
        key = arguments.pattern, arguments.kinds, _settings(), torch.get_num_threads()
        known = self._replays.get(key)
        if known is not None and known[0].is_current():
            self._hits += 1
            return known[1](arguments.tensors)
        if any(map(_is_special, arguments.tensors)):
            return self._function(*args, **kwargs)
        try:
            recording, reason = self._recording_for(arguments, self._unsettled < MAX_UNSETTLED), None
        except Exception as error:
            recording, reason = None, error
        if recording is None:
            return self._directly(args, kwargs, arguments, reason)
        replay = recording.replay_for(arguments.tensors)
        with self._lock:
            if recording.is_reusable:
                self._replays[key] = recording, replay
            if len(self._replays) > MAX_SIZES:
                self._replays.popitem(last=False)
        return replay(arguments.tensors)

    def cache_info(self) -> CacheInfo:
        """`hits` counts the calls that reused a trace, and `misses` the others."""
        return CacheInfo(self._hits, self._misses)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return partial(self, instance) if is_dynamo_compiling() else self._method.__get__(instance)

    def __reduce__(self) -> Any:
        """Traces are not stored. A decorated function is found by its name, which is now this object's."""
        home = inspect.getmodule(self._function)
        name = getattr(self, "__qualname__", "")
        return name if getattr(home, name, None) is self else (Jitted, (self._function,))

    def _recording_for(self, arguments: Arguments, may_change_state: bool) -> Recording | None:
        """A trace whose guards accept the arguments, new if need be. None if tracing has failed for them before."""
        from lazyein.compiling.recording import Recording  # here, since it imports sympy

        category = _category_of(arguments)
        with self._lock:
            self._traces = [pair for pair in self._traces if pair[1].is_current()]
            for known, recording in self._traces:
                if known == category and recording.accepts(*arguments.tensors):
                    self._hits += 1
                    return recording
            self._misses += 1
            if category in self._untraceable:
                return None

            def call(tensors: Sequence[Tensor]) -> Any:
                args, kwargs = arguments.over(tensors)
                given = _contents(args, kwargs)
                result = self._function(*args, **kwargs)
                if _contents(args, kwargs) != given:
                    raise TraceError("it changes a list or dict that it is given. Return the new one.")
                return result

            roots = self._function, *arguments.objects()
            recording = Recording(call, arguments.tensors, arguments.names(self._function), roots, may_change_state)
            self._unsettled = 0 if recording.is_reusable else self._unsettled + 1
            if recording.is_reusable:
                self._traces = [*self._traces[1 - MAX_TRACES :], (category, recording)]
            self.guards[:] = recording.guards
            return recording

    def _directly(self, args: Any, kwargs: Any, arguments: Arguments, reason: Exception | None) -> Any:
        """If the function itself is at fault, it raises here, with real sizes in the message."""
        result = self._function(*args, **kwargs)
        if reason is not None:
            self._untraceable.add(_category_of(arguments))
            name = getattr(self, "__name__", "the function")
            why = f"{type(reason).__name__}: {str(reason).partition(chr(10))[0]}"
            warnings.warn(f"le.jit cannot trace {name}, which runs as it is. {why}", RuntimeWarning, stacklevel=4)
        return result


def _is_being_traced() -> bool:
    """Whether something else is following torch calls or changing them, and so must see the function's own."""
    return is_recorded() or is_transformed() or is_autocast_on() or current_trace() is not None


def _is_special(tensor: Tensor) -> bool:
    """Torch's own calls differ for a conjugate view, and a trace would not see a tensor's own attributes."""
    return tensor.is_conj() or any(name[0] != "_" for name in vars(tensor))


def _contents(*containers: Any) -> Any:
    leaves, structure = pytree.tree_flatten(containers)
    return structure, [id(leaf) for leaf in leaves]


def _settings() -> Hashable:
    # These change torch's calls before a trace sees them. Most often that is a default device.
    modes = tuple(getattr(mode, "device", mode) for mode in function_modes()) if count_function_modes() else ()
    autograd = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return current_options(), autograd, torch.get_default_dtype(), modes


def _category_of(arguments: Arguments) -> Hashable:
    """What a trace depends on, apart from what its guards check."""
    return arguments.pattern, tuple(tensor.requires_grad for tensor in arguments.tensors), _settings()


def jit(fn: Callable[..., Any]) -> Jitted:
    """`fn`, traced once with symbolic sizes, and replayed while the guards of that trace hold. Also a decorator.

    `fn` takes and returns tensors, alone or in tuples, lists and dicts. Tensors that it captures are read at each
    call. Its Python side effects happen only when it is traced. If it cannot be traced, as when it branches on data,
    it runs as it is, with a warning.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function, not a {type(fn).__name__}.")
    return Jitted(fn)
