"""Runs a small model whose 16-bit projections count as large."""

from unittest import mock

from tests.vllm_plugin.simulator import moe


def run(case, folder):
    """The result, and how many projections the operator's body was called for."""
    from fusion_passes.integrations.vllm.passes import projections

    operator = projections.project
    with (
        mock.patch.object(projections, "LEAST_BYTES", 0),
        mock.patch.object(operator, "body", wraps=operator.body) as body,
    ):
        return moe.run(case, folder), body.call_count
