"""A pass gives the inputs of the wanted layers side by side in one array. These functions take it apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from foredraft.engine.arrays import Array
from foredraft.engine.drafter import CachedTokens


def all_layers(wishes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """The layers that any of several drafters wants."""
    return tuple(dict.fromkeys(layer for layers in wishes for layer in layers))


def by_layer(states: Array | None, layers: tuple[int, ...]) -> dict[int, Array]:
    """From [rows, layers * hidden] to a view [rows, hidden] for each layer."""
    if states is None:
        return {}
    size = states.shape[1] // len(layers)
    return {layer: states[:, place * size : (place + 1) * size] for place, layer in enumerate(layers)}


def only_layers(
    added: Sequence[CachedTokens], layers: tuple[int, ...], wanted: tuple[int, ...]
) -> Sequence[CachedTokens]:
    """`added`, whose states are those of `layers`, as a drafter that asked for `wanted` expects it."""
    if wanted == layers:
        return added
    places = [layers.index(layer) for layer in wanted]

    def cut(states: Array | None) -> Array | None:
        if states is None or not places:
            return None
        return states.reshape(len(states), len(layers), -1)[:, places].reshape(len(states), -1)

    return [replace(each, states=cut(each.states)) for each in added]
