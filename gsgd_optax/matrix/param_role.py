"""The role and the axes of one parameter."""

import math
from dataclasses import dataclass, field

Shape = tuple[int, ...]

KINDS = ("vector", "embedding", "head", "matrix")
MATRIX_KINDS = ("matrix", "head")  # The weights that multiply a layer's input.


@dataclass(frozen=True)
class ParamRole:
    r"""How `muon`, `soap`, `shampoo` and `auto` treat one leaf $W$, as an entry of their `roles=`.

    An axis that is neither fan-in nor fan-out is a batch axis, with one matrix at each index.

    Attributes:
        kind: `"vector"`, `"embedding"`, `"head"` or `"matrix"`.
        fan_in_axes: The axes that the layer sums over. An embedding's rows are its fan-in.
        fan_out_axes: The axes of the layer's output.
        split_axis: A fan-in or fan-out axis of a fused kernel, whose parts are separate matrices.
        split_sizes: The lengths of the consecutive parts of `split_axis`.
        is_tied: Whether an embedding is the output layer too. By default it is, unless some other
            leaf is a head.
        source: `"inferred"`, `"traced"` or `"override"`. Comparison ignores it.

    Examples:
        >>> experts = gx.ParamRole("matrix", fan_in_axes=(1,), fan_out_axes=(2,))
        >>> experts.get_matrix_shape((8, 64, 32))
        (8, 64, 32)
        >>> qkv = gx.ParamRole("matrix", (0,), (1,), split_axis=1, split_sizes=(64, 16, 16))
        >>> qkv.get_part_shapes((64, 96))
        [(64, 64), (64, 16), (64, 16)]
    """

    kind: str
    fan_in_axes: tuple[int, ...] = ()
    fan_out_axes: tuple[int, ...] = ()
    split_axis: int | None = None
    split_sizes: tuple[int, ...] = ()
    is_tied: bool | None = None
    source: str = field(default="override", compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.is_tied is None and self.kind != "embedding":
            object.__setattr__(self, "is_tied", False)

    def get_batch_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(a for a in range(ndim) if a not in self.fan_in_axes + self.fan_out_axes)

    def get_part_shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each part of a leaf: `[shape]` without a `split_axis`."""
        if self.split_axis is None:
            return [shape]
        axis = self.split_axis % len(shape)
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in self.split_sizes]

    def get_matrix_shape(self, shape: Shape) -> Shape:
        """(batch size, fan-in, fan-out)."""
        groups = self.get_batch_axes(len(shape)), self.fan_in_axes, self.fan_out_axes
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups)
