"""The role and the axes of one parameter."""

import math
from dataclasses import dataclass

KINDS = ("vector", "embedding", "head", "matrix")
MATRIX_KINDS = ("matrix", "head")  # The weights that multiply a layer's input.


@dataclass(frozen=True)
class ParamRole:
    r"""How the matrix optimizers treat one leaf $W$. Axes in neither list are batch axes.

    Attributes:
        kind: `"vector"`, `"embedding"`, `"head"` or `"matrix"`.
        fan_in_axes: The axes that the layer sums over. An embedding's rows are its fan-in.
        fan_out_axes: The axes of the layer's output.

    Examples:
        >>> experts = gx.ParamRole("matrix", fan_in_axes=(1,), fan_out_axes=(2,))
        >>> experts.get_matrix_shape((8, 64, 32))
        (8, 64, 32)
    """

    kind: str
    fan_in_axes: tuple[int, ...] = ()
    fan_out_axes: tuple[int, ...] = ()

    def get_batch_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(a for a in range(ndim) if a not in self.fan_in_axes + self.fan_out_axes)

    def get_matrix_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """(batch size, fan-in, fan-out)."""
        groups = self.get_batch_axes(len(shape)), self.fan_in_axes, self.fan_out_axes
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups)
