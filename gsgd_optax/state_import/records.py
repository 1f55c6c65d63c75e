"""The state of one transform of the source, under this package's field names."""

import dataclasses
from collections.abc import Collection

from gsgd_optax.state_import.source_tree import SourceNode


@dataclasses.dataclass(eq=False)
class Record:
    """A transform's state. Fields are removed as they are imported, and none may remain.

    Heavy ball's `trace` is named `last_step` here, since `momentum_buffer` has a `trace` too.
    """

    node: SourceNode
    fields: dict[str, SourceNode]
    count: SourceNode | None = None
    rounding_count: SourceNode | None = None
    is_own: bool = False  # Whether it is a stage or a preset of this package.
    stage_types: Collection[type] | None = None  # The built-in states that may read it, or any.
    packed_scalars: list[SourceNode] | None = None  # A preset's, until they are imported.
    preset: "Record | None" = None  # The preset that it is inside.
    is_read: bool = False

    @property
    def is_stage(self) -> bool:
        """Inside a preset, a stage's state looks like that of any other transform."""
        return self.is_own and self.preset is None
