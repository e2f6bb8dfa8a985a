"""The argument block and the grid with which TensileLite's host library launches a kernel.

Nothing in the block is padded. With `UseUniversalArgs` it is a header and then one product:

    count | launch parameters | M N batch K | D C A B | their strides | alpha beta | the epilogue's arguments

A grouped kernel gets the header alone, and finds a table of products in memory. This module serves `emulate`. The
kernels that we export read the same block through `kernels/hipblaslt`, which shares nothing with it.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmsmith.arithmetic import ceil_div
from gemmsmith.formats.hipblaslt.custom_kernel import CustomKernel

_IN_MEMORY = 1 << 30  # In the count: the products' arguments lie behind a pointer.
_SCALAR_CODES = {"S": "f", "D": "d", "I": "i"}


@dataclass(frozen=True, kw_only=True)
class Product:
    """One call, or one member of a group. An address that is absent is null."""

    m: int
    n: int
    k: int
    batch: int
    addresses: Mapping[str, int]  # By our tensors' names, with "workspace" and "counters".
    strides: Mapping[str, tuple[int, int]]  # In elements: the leading dimension, and from batch to batch.
    scalars: Mapping[str, float]
    bias_type: int = 0
    bias_direction: int = 0  # 1 is along N.
    activation: int = 0


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *(value & 0xFFFFFFFF for value in values))


def _pointers(*addresses: int) -> bytes:
    return struct.pack(f"<{len(addresses)}Q", *addresses)


def tiles_of(kernel: CustomKernel, product: Product) -> tuple[int, int, int]:
    """Count the work-groups along M, along N and the parts of K, and along the batch."""
    along_n = ceil_div(product.n, kernel.tile["n"]) * kernel.split
    return ceil_div(product.m, kernel.tile["m"]), along_n, product.batch


def _group_count(kernel: CustomKernel, product: Product) -> int:
    x, y, z = tiles_of(kernel, product)
    return x * y * z


def _launch_words(kernel: CustomKernel, groups: int) -> bytes:
    values, first, second = kernel.parameters, kernel.split, 0
    if "SupportCustomWGM" in kernel.supports:
        second = values["WorkGroupMapping"]
        if kernel.version == 0:
            first = min(first, 255) | ((min(second, 255) & 0xFF) << 8)
        elif kernel.version == 2:
            span = values["WorkGroupMappingXCCGroup"]
            span = kernel.target.chip.compute_units if span == -1 else span
            second = (second & 0xFFFF) | (values["WorkGroupMappingXCC"] << 16) | (span << 22)
    if kernel.version == 2:
        first |= (values["GlobalSplitUCoalesced"] << 15) | (values["GlobalSplitUWorkGroupMappingRoundRobin"] << 14)
    if "SupportCustomStaggerU" in kernel.supports and values["StaggerU"]:
        first |= (values["StaggerU"] | (kernel.stagger_shift << 8) | (values["StaggerUMapping"] << 13)) << 16
    return _words(first, second, groups) if kernel.version else _words(first)


def _scalars(kernel: CustomKernel, product: Product, *names: str) -> bytes:
    """A half is passed twice over, to fill its word."""
    letter = kernel.type.types["ComputeDataType"]
    values = [int(product.scalars[name]) if letter == "I" else product.scalars[name] for name in names]
    if letter == "H":
        return b"".join(struct.pack("<ee", value, value) for value in values)
    return struct.pack(f"<{len(values)}{_SCALAR_CODES[letter]}", *values)


def _operands(kernel: CustomKernel, product: Product) -> bytes:
    """With a split, the workspace takes the place of D, and of C unless the kernel finishes the sum itself."""
    addresses, strides = {"c": 0, **product.addresses}, {"c": product.strides["d"], **product.strides}
    if kernel.split > 1:
        for name in "d" if kernel.reduces_itself else "dc":
            addresses[name] = addresses["workspace"]
        if not kernel.reduces_itself:
            strides["d"] = strides["c"] = (product.m, product.m * product.n)
    return (
        _words(product.m, product.n, product.batch, product.k)
        + _pointers(*(addresses[name] for name in "dcab"))
        + _words(*(stride for name in "dcab" for stride in strides[name]))
        + _scalars(kernel, product, "alpha", *("beta",) * kernel.type.options["UseBeta"])
    )


def _epilogue(kernel: CustomKernel, product: Product) -> bytes:
    options = kernel.type.options

    def pointers(*names: str) -> bytes:
        return _pointers(*(product.addresses.get(name, 0) for name in names))

    block = b""
    if options["UseScaleAB"]:
        block += pointers("scale_a", "scale_b")
    if options["UseScaleCD"]:
        block += pointers("scale_c", "scale_d")
    if options["UseScaleAlphaVec"]:
        block += pointers("alpha_vector")
    if options["UseBias"]:
        block += pointers("bias") + _words(product.bias_type, product.strides.get("bias", (0, 0))[1])
    if 3 in (options["UseBias"], options["UseScaleAlphaVec"]):
        block += _words(product.bias_direction)
    if options["UseE"]:
        block += pointers("aux") + _words(*product.strides.get("aux", (0, 0)))
    if kernel.type.activation in ("all", "hipblaslt_all"):
        block += _scalars(kernel, product, "activation_a", "activation_b") + _words(product.activation)
    if options["OutputAmaxD"]:
        block += pointers("amax", "workspace", "counters")
    if kernel.reduces_itself:
        block += pointers("d", "counters") + _words(0)
    return block


def single_launch(kernel: CustomKernel, product: Product) -> tuple[bytes, tuple[int, int, int]]:
    """Return the argument block and the grid. From version 1 the grid has one dimension."""
    groups = _group_count(kernel, product)
    launch = _launch_words(kernel, groups)
    operands = _operands(kernel, product)
    epilogue = _epilogue(kernel, product)
    block = _words(1) + launch + operands + epilogue if kernel.is_universal else operands + launch + epilogue
    return block, (groups, 1, 1) if kernel.version else tiles_of(kernel, product)


def group_table(kernel: CustomKernel, products: Sequence[Product]) -> bytes:
    """Give each product's first work-group, and then each one's arguments."""
    counts = [_group_count(kernel, product) for product in products]
    starts = _words(*(sum(counts[:index]) for index in range(len(counts))))
    return starts + b"".join(_operands(kernel, product) + _epilogue(kernel, product) for product in products)


def grouped_launch(kernel: CustomKernel, products: Sequence[Product], table: int) -> tuple[bytes, tuple[int, int, int]]:
    """`table` is the address of `group_table`'s bytes."""
    groups = sum(_group_count(kernel, product) for product in products)
    if kernel.is_universal:
        header = _words(len(products) | _IN_MEMORY) + _launch_words(kernel, groups) + _pointers(table)
    else:
        header = _words(len(products)) + _pointers(0, table) + _words(groups) + _launch_words(kernel, 0)
    return header + _pointers(*(products[0].addresses[name] for name in ("counters", "workspace"))), (groups, 1, 1)
