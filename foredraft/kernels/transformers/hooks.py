"""Forward hooks that last for one pass. They ignore the passes that other threads make on the same model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor, nn


@contextmanager
def recorded_input(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that collects the first argument of each call of `module`."""
    thread, inputs = get_ident(), list[Tensor]()

    def record(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        if get_ident() == thread:
            inputs.extend(args[:1])

    with module.register_forward_pre_hook(record):
        yield inputs


@contextmanager
def forced_positions(model: Any, positions: Tensor) -> Iterator[None]:
    """Make a BART-like decoder use `positions` [rows, width]. By itself it gives all rows the same ones."""
    thread, table = get_ident(), model.get_decoder().embed_positions

    # `kwargs` needs a default: while the hook is being removed, another thread's pass may call it without them.
    def flatten(_: nn.Module, args: Any, kwargs: Any = None) -> Any:
        return (args, kwargs | {"position_ids": positions.flatten()}) if get_ident() == thread else None

    def unflatten(_: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return output.reshape(*positions.shape, -1) if get_ident() == thread else None

    with table.register_forward_pre_hook(flatten, with_kwargs=True), table.register_forward_hook(unflatten):
        yield
