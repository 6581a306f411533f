"""A whole ``vllm serve`` on a simulated GPU, in place of ``fusion_passes/compare/launch.py``, which it then runs.

The parser, the front end and the scheduler are vLLM's. The worker computes ``tests.compare.stand_in``'s toy model.
"""

# ruff: noqa: E402

import itertools
import math
import random
import time

from tests.vllm_plugin.simulator.boot import simulate

simulate("sm_90")  # The engine's own process imports this module too.

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from fusion_passes.compare import launch, scores
from tests.compare import stand_in

NOISE = 0.1
"""In the logits of a server that has the toggle."""
_ANSWERS = {
    **dict.fromkeys(("init_device", "load_model", "initialize_from_config", "set_kv_cache_layout"), None),
    **dict.fromkeys(("get_kv_connector_handshake_metadata", "synchronize_device", "update_max_model_len"), None),
    "get_kv_cache_layer_configs": {},
    "get_kv_cache_spec": {},
    "extensible_kv_cache_unsupported_reason": "there is no KV cache",
    "get_supported_tasks": ("generate",),
    "compile_or_warm_up_model": CompilationTimes(0, 0),
}


def _rows(pairs, noise):
    """For each token and the one before it: the token and then the likeliest, their log-probabilities, and its rank."""
    everything = [(token, stand_in.logprobs(previous, noise)) for previous, token in pairs]
    ids = [[token, *list(each)[: scores.TOP]] for token, each in everything]
    values = [[each.get(i, -30.0) for i in row] for row, (_, each) in zip(ids, everything, strict=True)]
    ranks = [[*each, token].index(token) + 1 for token, each in everything]
    return np.array(ids), np.array(values, np.float32), np.array(ranks)


class Worker(WorkerBase):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self).update({name: lambda *_, answer=answer, **__: answer for name, answer in _ANSWERS.items()})
        self.noise, self.requests = 0.0, {}
        if "post_grad_custom_post_pass" in self.vllm_config.compilation_config.inductor_compile_config:
            self.noise = NOISE
            print("mx-fusion: the pass is installed")

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def execute_model(self, step):
        time.sleep(0.02)  # Or a whole reply could reach the client in one piece.
        prompts = {}
        for new in step.scheduled_new_reqs:
            tokens, settings = new.prompt_token_ids, new.sampling_params
            self.requests[new.req_id] = tokens[-1], random.Random(f"{settings.seed} {tokens}")
            if settings.prompt_logprobs:
                rows = _rows(itertools.pairwise(tokens), self.noise)
                prompts[new.req_id] = LogprobsTensors(*map(torch.from_numpy, rows))
        names, pairs = list(step.num_scheduled_tokens), []
        for name in names:
            previous, draw = self.requests[name]
            everything = stand_in.logprobs(previous, self.noise)
            (token,) = draw.choices(list(everything), list(map(math.exp, everything.values())))
            self.requests[name] = token, draw
            pairs.append((previous, token))
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[[token] for _, token in pairs],
            logprobs=LogprobsLists(*_rows(pairs, self.noise)) if pairs else None,
            prompt_logprobs_dict=prompts,
        )


if __name__ == "__main__":
    adjust = launch.adjust

    def with_toy_worker(args, **settings):
        adjust(args, **settings)
        vars(args).update(worker_cls="__mp_main__.Worker", async_scheduling=False, enable_prefix_caching=False)

    launch.adjust = with_toy_worker
    launch.main()
