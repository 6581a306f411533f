"""vLLM's GPU worker, with random weights."""

from typing import Any

from vllm.v1.worker import gpu_worker

from fusion_passes.compare.random_weights import use_random_weights


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        use_random_weights()
        super().load_model(**options)
