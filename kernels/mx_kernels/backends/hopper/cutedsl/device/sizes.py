"""The sizes of ``hopper/layout.py``, which a build is handed in its environment."""

import json
import os

_GIVEN = json.loads(os.environ["MX_LAYOUT"])

TILE_N: int = _GIVEN["TILE_N"]
TILE_K: int = _GIVEN["TILE_K"]
SEGMENT: int = _GIVEN["SEGMENT"]
TILE_BYTES: dict[str, int] = _GIVEN["TILE_BYTES"]
"""In shared memory, by the weight's format."""
CODE_BYTES: int = _GIVEN["CODE_BYTES"]
FACTOR_BYTES: int = _GIVEN["FACTOR_BYTES"]
DEPTH: int = _GIVEN["DEPTH"]
WARPS: int = _GIVEN["WARPS"]
HEADER_BYTES: int = _GIVEN["HEADER_BYTES"]
RCEIL_CARRY: int = _GIVEN["RCEIL_CARRY"]
NO_SHIFT: int = _GIVEN["NO_SHIFT"]
STAGE_K = DEPTH * TILE_K
