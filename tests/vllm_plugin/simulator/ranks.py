"""What a pair of ranks does beyond tensor parallelism: data parallelism, and load balancing."""

import contextlib
from dataclasses import replace

import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, get_ep_group, get_world_group, initialize_model_parallel
from vllm.distributed.eplb.eplb_communicator import TorchDistNcclEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.forward_context import set_forward_context
from vllm.v1.worker import workspace

from tests.vllm_plugin import cases
from tests.vllm_plugin.simulator import blocks, engine, moe


def _regroup(tensor_ranks, data_ranks):
    destroy_model_parallel()
    parallel = ParallelConfig(data_parallel_size=data_ranks, all2all_backend="allgather_reducescatter")
    with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
        initialize_model_parallel(tensor_ranks, backend="gloo")


@contextlib.contextmanager
def _data_parallel():
    _regroup(1, ranks := get_world_group().world_size)
    workspace.init_workspace_manager(torch.device("cpu"))
    try:
        yield ranks
    finally:
        workspace.reset_workspace_manager()
        _regroup(ranks, 1)


def data_parallel(case, folder):
    """Each rank has the number of tokens that ``case.rows`` gives it."""
    with _data_parallel() as ranks, moe.watching() as (layers, routed, described):
        case = replace(case, engine=case.engine | {"data_parallel_size": ranks})
        with engine.loaded(case, folder) as (model, config, result):
            rank = config.parallel_config.data_parallel_rank = get_world_group().rank
            m, counts = case.rows[rank], torch.tensor(case.rows, dtype=torch.int32)
            result.outputs[m], result.calls[m] = engine.forward(model, config, m, num_tokens_across_dp=counts)
    moe.describe(result, layers, described)
    result.routed = routed
    return result


def balance(case, folder, before, after):
    """Moves experts from the places that ``before`` lists to those of ``after``, as vLLM's load balancer does.

    Gives each layer's results in both arrangements, with every token sent to the last copy of its experts.
    """
    x, shares, ids = blocks.inputs(case)
    group, outputs = get_ep_group().device_group, []
    with blocks.loaded(case, folder) as (layers, _, config, result), set_forward_context(None, config):
        weights = [list(layer.get_expert_weights()) for layer in layers]
        old, new = (torch.tensor([each] * cases.LAYERS) for each in (before, after))
        for arrangement in (before, after):
            places = torch.tensor([place for _, place in sorted({e: p for p, e in enumerate(arrangement)}.items())])
            outputs.append([layer.forward_modular(x, shares, places[ids].int()).float() for layer in layers])
            for index in range(cases.LAYERS) if arrangement is before else ():
                own, spare = slice(index, index + 1), [torch.empty_like(each) for each in weights[index]]
                communicator = TorchDistNcclEplbCommunicator(group)
                rearrange_expert_weights_inplace(old[own], new[own], weights[own], spare, group, communicator)
    for output in (output for each in outputs for output in each):
        torch.distributed.all_reduce(output, group=group)
    return result, (x, ids, shares), *outputs
