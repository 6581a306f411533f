"""vLLM's GPU worker, with random weights."""

from typing import Any

from vllm.v1.worker import gpu_worker

from fusion_passes.compare.random_weights import use_random_weights


class Worker(gpu_worker.Worker):
    fill: Any = None
    """Draws a model's weights, in place of what its config implies."""

    def load_model(self, **options: Any) -> None:
        use_random_weights(self.fill)
        super().load_model(**options)
