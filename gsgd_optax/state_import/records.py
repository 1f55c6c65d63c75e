"""The state of one transform of the source, under this package's field names."""

import dataclasses
from collections.abc import Collection
from typing import Any

from gsgd_optax.state_import.source_tree import SourceNode

BIAS_CORRECTION = "bias_correction"  # 1 − ∏γ, which format 2 stores as mean_log_decay.


@dataclasses.dataclass(eq=False)
class Record:
    """A transform's state. Fields are removed as they are imported, and none may remain.

    Heavy ball's `trace` is named `last_step` here, since `momentum_buffer` has a `trace` too.
    """

    node: SourceNode
    fields: dict[str, SourceNode]
    count: SourceNode | None = None
    rounding_count: SourceNode | None = None
    format: int | None = None  # 1 or 2 for a stage of this package, and None for all else.
    stage_types: Collection[type] | None = None  # The built-in states that may read it, or any.
    packed_scalars: list[SourceNode] | None = None  # A format-2 preset's, until they are imported.
    preset: "Record | None" = None  # The format-2 preset that it is inside.
    bases: Any = None  # Format 1's, if the record is that of a stage inside eigenbasis.
    is_read: bool = False

    @property
    def is_stage(self) -> bool:
        """Inside a format-2 preset, a stage's state looks like that of any other transform."""
        return self.format is not None and self.preset is None
