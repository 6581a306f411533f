"""What the benchmark needs of a kernel that it times."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from benchmarks.experts.layers import Checkpoint

Run = Callable[..., Tensor]
"""Takes the tokens, the ids and the router's weights, or what its contender's ``inputs`` makes of them."""


class Contender(NamedTuple):
    """Holds only the checkpoint's distinct experts, repacked. Each ``load`` lays out a new copy of the whole layer."""

    load: Callable[[], Run]
    inputs: Callable[[Tensor, Tensor, Tensor], tuple[Any, ...]] = lambda *batch: batch
    built: bool = False
    """Whether its kernels are all there before it has run."""


Builder = Callable[[Checkpoint, Sequence[int]], Contender]
"""Takes the numbers of tokens to come too."""


def padding(checkpoint: Checkpoint) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    return lambda x, ids, weights: (F.pad(x, (0, checkpoint.shape.hidden - x.shape[1])), ids, weights)
