"""The docs' examples run as they stand. Small random models stand in for those that they would download."""

import json
import logging
import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

from benchmarks.serving import schedule
from fusion_passes import cli
from mx_kernels.build import jit
from mx_kernels.plan import tuning
from mx_kernels.tools import warmup

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|ibm-granite|meta-llama|openai)/[\w.-]+")
HAS_EXPERTS = re.compile(r"A3B|a400m|gpt-oss")
NEEDS_A_GPU = re.compile(r'vllm\.LLM|\.to\("cuda"\)')
ONLY_PARSED = ("compare", "tune", "demo", "doctor")
"""The first two need a GPU, and the others are slow and have tests of their own."""


def blocks(page, *languages):
    found = re.findall(r"^( *)```(\w+)\n(.*?)^\1```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(code) for _, language, code in found if language in languages]


def pages_with(*languages, holding=""):
    pages = [page for page in PAGES if any(re.search(holding, each) for each in blocks(page, *languages))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Puts folders in the place of an example's Hugging Face names."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    sizes |= {"num_key_value_heads": 4, "vocab_size": 8192}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    folders = [tmp_path_factory.mktemp(name) for name in ("dense", "experts")]
    configs = transformers.LlamaConfig(**sizes), transformers.Qwen3MoeConfig(**sizes, **experts)
    for folder, config in zip(folders, configs, strict=True):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return lambda text: HUB_NAME.sub(lambda name: str(folders[bool(HAS_EXPERTS.search(name[0]))]), text)


@pytest.fixture(autouse=True)
def leaving_no_trace(tmp_path, monkeypatch):
    """Kernels are listed, and not compiled: ``tests/hopper`` does that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warmup.Kernels, "_build_one", lambda self, kernel: None)
    monkeypatch.setattr(jit, "ensure", lambda builds, cache: builds)
    monkeypatch.setattr(logging, "basicConfig", lambda: None)
    torch._dynamo.reset()
    rules = transformers.conversion_mapping
    rules.get_checkpoint_conversion_mapping("llama")  # It fills the table.
    with mock.patch.dict(rules._checkpoint_conversion_mapping_cache):
        yield
    logging.getLogger("mx_kernels").setLevel(logging.NOTSET)


@pages_with("python")
def test_a_pages_python_runs_from_top_to_bottom(page, local, tmp_path, monkeypatch):
    module = types.ModuleType("example_of_" + page.stem.replace("-", "_"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, code in enumerate(blocks(page, "python")):
        (file := tmp_path / f"example_{number}.py").write_text(local(code))
        module.__file__, compiled = str(file), compile(file.read_text(), file, "exec")
        if not NEEDS_A_GPU.search(code):
            with torch._inductor.config.patch(fallback_by_default=True):  # It spares the C++ compiler.
                exec(compiled, vars(module))


def commands(block):
    """Each line's words, with no comment, leading variable or Dockerfile keyword."""
    for line in block.replace("\\\n", " ").splitlines():
        if line.startswith("ENTRYPOINT "):
            yield json.loads(line.removeprefix("ENTRYPOINT "))
        else:
            yield shlex.split(re.sub(r"^(RUN |\w+=\S+ )+", "", line), comments=True)


@pages_with("bash", "dockerfile", holding="mx-fusion |benchmarks.serving|--compilation-config")
def test_a_pages_commands_run(page, local, tmp_path, monkeypatch):
    for name in ONLY_PARSED:
        monkeypatch.setattr(getattr(cli, name), "run", lambda args: 0)
    for number, block in enumerate(blocks(page, "bash", "dockerfile")):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        for words in commands(local(block)):
            if words[:1] == ["mx-fusion"]:
                assert cli.main(words[1:]) == 0, words
            elif words[:3] == ["python", "-m", "benchmarks.serving"]:
                assert schedule.plan_groups(words[3:]), words
            elif "--compilation-config" in words:
                assert "+act_mul_and_quant" in json.loads(words[words.index("--compilation-config") + 1])["custom_ops"]


def test_the_example_of_a_tuning_table_is_one(tmp_path):
    (example,) = blocks(ROOT / "docs" / "tuning.md", "json")
    (tmp_path / "table.json").write_text(example)
    assert tuning.read(tmp_path / "table.json").entries["mxfp8", 7168, 8192].low_m_max == 64
