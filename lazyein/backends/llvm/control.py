"""Loops and mutable values in LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from llvmlite import ir

from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.vector import Builder, Vec, where


class Variable:
    """A value that changes. LLVM turns it into a register."""

    def __init__(self, initial: Vec) -> None:
        self._builder, self._dtype, self._lanes = initial.builder, initial.dtype, initial.lanes
        with self._builder.goto_block(self._builder.function.entry_basic_block):
            self._slot = self._builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Vec:
        return Vec(self._builder, self._builder.load(self._slot), self._dtype)

    def set(self, value: Vec) -> None:
        self._builder.store(value.splat(self._lanes).value, self._slot)


def started(function: ir.Function, target: Target) -> Builder:
    """A builder after an entry block of its own, which is where variables are allocated."""
    builder = Builder(function.append_basic_block("entry"), target)
    body = function.append_basic_block("start")
    builder.branch(body)
    builder.position_at_end(body)
    return builder


def index(builder: Builder, value: Vec | int) -> Vec:
    return value if isinstance(value, Vec) else builder.const(value, torch.int64)


def counting_from(first: Vec, lanes: int) -> Vec:
    return first + Vec(first.builder, ir.VectorType(first.value.type, lanes)(list(range(lanes))), first.dtype)


def smaller(a: Vec, b: Vec | int) -> Vec:
    return where(a < b, a, b)


def divide(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The quotient and remainder of two positive scalars."""
    quotient = Vec(a.builder, a.builder.udiv(a.value, b.value), a.dtype)
    return quotient, a - quotient * b


@contextmanager
def loop_while(builder: Builder, condition: Callable[[], Vec]) -> Iterator[None]:
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().value, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


@contextmanager
def loop_range(builder: Builder, start: Vec | int, stop: Vec | int, step: int = 1) -> Iterator[Vec]:
    """A loop that runs at least once, so that whatever it does not change can move out of it."""
    counter = Variable(index(builder, start))
    body, after = builder.append_basic_block("loop"), builder.append_basic_block("after")
    builder.branch(body)
    builder.position_at_end(body)
    value = counter.get()
    yield value
    following = Vec(builder, builder.add(value.value, value.value.type(step), flags=["nsw"]), value.dtype)
    counter.set(following)
    builder.cbranch((following < stop).value, body, after)
    builder.position_at_end(after)
