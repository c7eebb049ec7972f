"""The library's structs and functions, as `src/api.h` declares and explains them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from ctypes import POINTER, Structure, c_char_p, c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from foredraft.engine.errors import InputError

VERSION = 8
NO_MEMORY = -2
NONE = -1
SHARED = -3
IDENTITY, SILU, GELU_TANH, CLAMPED_SILU = range(4)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


# A Buffer is given as (address, count), and doesn't keep its memory alive.
Buffer = _struct("Buffer", data=c_void_p, count=c_int64)

ModelOptions = _struct(
    "ModelOptions", isa=c_int64, threads=c_int64, vocab=c_int64, hidden=c_int64, layers=c_int64, context=c_int64
)
Part = _struct("Part", bytes=Buffer, format=c_char_p, grid=Buffer)
MatrixSource = _struct(
    "MatrixSource",
    parts=Buffer,
    bias=Buffer,
    inputs=c_int64,
    outputs=c_int64,
    gated=c_int64,
    round_to=c_char_p,
    bf16_dots=c_int64,
)
Norm = _struct("Norm", weight=c_int64, eps=c_float, bias=c_int64, centred=c_int64)
NO_NORM = Norm(NONE, 0, NONE)
Activation = _struct("Activation", kind=c_int64, limit=c_float, slope=c_float)
Residual = _struct("Residual", input_norm=Norm, output_norm=Norm, scale=c_float, final_scale=c_float)
AttentionBlock = _struct(
    "AttentionBlock",
    residual=Residual,
    qkv=c_int64,
    output=c_int64,
    cache_layer=c_int64,
    rope=c_int64,
    heads=c_int64,
    window=c_int64,
    query_norm=Norm,
    key_norm=Norm,
    norm_across_heads=c_int64,
    scale=c_float,
    soft_cap=c_float,
    value_norm=Norm,
    sinks=c_int64,
    gated=c_int64,
    borrows_cache=c_int64,
)
ShortConvBlock = _struct(
    "ShortConvBlock",
    residual=Residual,
    input=c_int64,
    output=c_int64,
    recurrent_layer=c_int64,
    weights=c_int64,
    bias=c_int64,
)
GatedDeltaBlock = _struct(
    "GatedDeltaBlock",
    residual=Residual,
    input=c_int64,
    output=c_int64,
    recurrent_layer=c_int64,
    key_heads=c_int64,
    value_heads=c_int64,
    key_dim=c_int64,
    value_dim=c_int64,
    tiled=c_int64,
    conv=c_int64,
    decay=c_int64,
    step=c_int64,
    norm=Norm,
)
DenseBlock = _struct("DenseBlock", residual=Residual, up=c_int64, down=c_int64, activation=Activation)
Routing = _struct(
    "Routing",
    active=c_int64,
    sigmoid=c_int64,
    normalise=c_int64,
    preferences=c_int64,
    expert_scales=c_int64,
    logit_scale=c_float,
    eps=c_float,
    scale=c_float,
)
ExpertsBlock = _struct(
    "ExpertsBlock",
    residual=Residual,
    first=c_int64,
    count=c_int64,
    shared=c_int64,
    activation=Activation,
    router=c_int64,
    shared_gate=c_int64,
    routing=Routing,
    router_norm=Norm,
    routed_output_norm=Norm,
    shared_input_norm=Norm,
    shared_output_norm=Norm,
)
LayerEmbeddingBlock = _struct(
    "LayerEmbeddingBlock",
    residual=Residual,
    table=c_int64,
    first_column=c_int64,
    projection=c_int64,
    gate=c_int64,
    output=c_int64,
    projection_norm=Norm,
    activation=Activation,
)
Ends = _struct(
    "Ends",
    embedding=c_int64,
    head=c_int64,
    final_norm=Norm,
    embedding_scale=c_float,
    logit_scale=c_float,
    half_cache=c_int64,
    positions=c_int64,
    logit_cap=c_float,
)
PassRequest = _struct(
    "PassRequest", feeds=Buffer, logits=Buffer, hidden=Buffer, taps=Buffer, states=Buffer, inputs=Buffer
)
CacheSizes = _struct("CacheSizes", filled_bytes=c_int64, reserved_bytes=c_int64, settled=c_int64)
CacheContents = _struct("CacheContents", length=c_int64, keys=Buffer, values=Buffer, state=Buffer, records=Buffer)
CopyOptions = _struct(
    "CopyOptions", format=c_char_p, vocab=c_int64, skipped_layers=Buffer, sample=Buffer, blank=c_int64
)
CellOptions = _struct(
    "CellOptions",
    mix=c_int64,
    middle=c_int64,
    gate_up=c_int64,
    down=c_int64,
    output=c_int64,
    tokens=Buffer,
    vectors=Buffer,
    gain=c_float,
    foreign_bias=c_float,
)

_LIST = c_void_p, c_int64  # an address and a count

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "fd_borrow_threads": (c_void_p, c_void_p, c_void_p),
    "fd_free": (c_int64,),
    "fd_checksum": (POINTER(Part), c_int64, c_int64),
    "fd_create": (POINTER(ModelOptions),),
    "fd_add_matrix": (c_int64, c_int64, POINTER(MatrixSource)),
    "fd_add_vector": (c_int64, *_LIST),
    "fd_add_rope": (c_int64, c_int64, c_int64, c_float),
    "fd_add_cache_layer": (c_int64, c_int64, c_int64, c_int64),
    "fd_add_recurrent_layer": (c_int64, c_int64, c_int64, c_int64),
    "fd_add_block": (c_int64, c_int64, c_char_p, *_LIST),
    "fd_finish": (c_int64, POINTER(Ends)),
    "fd_weight_bytes": (c_int64,),
    "fd_weight_memory": (c_int64, c_int64, POINTER(Part), c_int64),
    "fd_forward": (c_int64, POINTER(PassRequest)),
    "fd_token_vectors": (c_int64, c_int64, *_LIST, *_LIST),
    "fd_open": (c_int64,),
    "fd_close": (c_int64, c_int64),
    "fd_fork_length": (c_int64, c_int64, c_int64),
    "fd_fork": (c_int64, c_int64, c_int64),
    "fd_crop": (c_int64, c_int64, c_int64),
    "fd_keep": (c_int64, c_int64, *_LIST),
    "fd_checkpoint": (c_int64, c_int64),
    "fd_read_layer": (c_int64, c_int64, c_int64, c_int64, *_LIST),
    "fd_transfer": (c_int64, c_int64, POINTER(CacheContents), c_int64),
    "fd_cache_sizes": (c_int64, c_int64, POINTER(CacheSizes)),
    "fd_most_cache_bytes": (c_int64, c_int64),
    "fd_pages_in_use": (c_int64,),
    "fd_start_copy": (c_int64, POINTER(CopyOptions)),
    "fd_continue_copy": (c_int64,),
    "fd_create_linear": (c_int64, c_int64, POINTER(MatrixSource)),
    "fd_apply": (c_int64, *_LIST, *_LIST),
    "fd_create_cell": (POINTER(CellOptions),),
    "fd_step": (*[c_int64] * 6, c_float, *_LIST, c_void_p, c_void_p, *_LIST, c_void_p, *_LIST),
}
"""The arguments of the functions that return a number, which is negative for an error."""

STRING_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "fd_error": (),
    "fd_isa": (c_int64,),
    "fd_format": (c_int64,),
    "fd_matrix_format": (c_int64, c_int64),
}
"""The arguments of the functions that return a string or None."""


def words(values: Iterable[int]) -> array[int]:
    """An int64 array. Keep it alive while its `buffer_info()`, an address and a count, is in use."""
    try:
        return array("q", values)
    except (TypeError, OverflowError) as error:
        raise InputError(f"ids and sizes must be 64-bit integers: {error}") from None


def floats(values: np.ndarray | None) -> tuple[int, int]:
    """The address and the count of an array, or of none. Keep the array alive while they are in use."""
    if values is None:
        return 0, 0
    if values.dtype != np.float32 or not values.flags.c_contiguous:
        raise InputError(f"expected a contiguous float32 array, not {values.dtype} with strides {values.strides}")
    return values.ctypes.data, values.size


def part_list(parts: Iterable[tuple[np.ndarray, str]]) -> Any:
    """An array of `Part`, from contiguous arrays and their formats. Keep those alive while it is in use."""
    listed = [Part((data.ctypes.data, data.nbytes), name.encode()) for data, name in parts]
    return (Part * len(listed))(*listed)
