"""Which files the command and load_model read, which the command copies, and who may read the copies."""

import json
import os
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import mx_kernels as mx
from mx_kernels.models import files
from mx_kernels.models.stream import quantize_checkpoint
from tests.runtime.models import build
from tests.runtime.test_checkpoints import UP, assert_same_tensors, quantize, source, tensors_in  # noqa: F401

WRITTEN = {"config.json", "generation_config.json", "model.safetensors"}
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Dense", "type": "projection.Dense"},
    {"path": "3_Normalize", "type": "sentence_transformers.models.Normalize"},
]
OWN = {
    "tokenizer_config.json": json.dumps(
        {"tokenizer_class": "RoFormerTokenizer", "auto_map": {"AutoTokenizer": ["words.Slow", None]}}
    ),
    "words.py": "from .tables import letters\nVOCAB_FILES_NAMES = {'vocab_file': 'words.dat'}",
    "modules.json": json.dumps(MODULES),
    **dict.fromkeys(
        ("tables.py", "words.dat", "projection.py", "vocab.txt", "LICENSE", "chat_template.jinja"), "x = 1"
    ),
    **dict.fromkeys(("additional_chat_templates/tools.jinja", "qformer_tokenizer/tokenizer.json"), "{}"),
    **dict.fromkeys(("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"), "{}"),
}
PRIVATE = (
    *(".service-account.json", "train_data.json", "notes.txt", "train.py", "LICENSE_KEY.txt", "trainer_state.json"),
    *("1_Pooling/notes.txt", "additional_chat_templates/.env", "pytorch_model.bin"),
)


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def edit(path, **fields):
    files.write_json(path, files.read_json(path) | fields)


def test_the_models_own_files_are_copied_and_all_others_named(quantize, source, tmp_path, capsys):  # noqa: F811
    fill(source, OWN | dict.fromkeys((*PRIVATE, "checkpoint-50/tokenizer.json"), "{}"))
    (tmp_path / "secret").write_text("not the model's")
    for name in ("link.txt", "merges.txt"):
        (source / name).symlink_to("../secret")
    out = quantize(source)
    assert listing(out) == WRITTEN | OWN.keys()
    assert all((out / name).read_text() == content for name, content in OWN.items())
    (line,) = (each for each in capsys.readouterr().out.splitlines() if each.startswith("Not copied"))
    assert set(line.partition(": ")[2].split(", ")) == {*PRIVATE, "link.txt", "merges.txt", "checkpoint-50/"}


def test_links_into_the_hubs_cache_or_to_another_model_are_followed(quantize, source, tmp_path):  # noqa: F811
    fill(tmp_path, {"blobs/0a1b": "cached", "base/vocab.txt": "shared"})
    (source / "merges.txt").symlink_to("../blobs/0a1b")
    (source / "vocab.txt").symlink_to("../base/vocab.txt")
    out = quantize(source)
    assert [(out / name).read_text() for name in ("merges.txt", "vocab.txt")] == ["cached", "shared"]
    assert not any(path.is_symlink() for path in out.iterdir())


@pytest.mark.parametrize(
    ("umask", "config", "expected"), [(0o022, 0o644, 0o644), (0o022, 0o600, 0o600), (0o027, 0o666, 0o640)]
)
def test_no_copy_is_more_readable_than_its_original(quantize, source, request, umask, config, expected):  # noqa: F811
    fill(source, OWN)
    modes = {".": 0o750, "1_Pooling": 0o700, "vocab.txt": 0o600, "LICENSE": 0o640}
    for name, mode in (modes | {"config.json": config}).items():
        (source / name).chmod(mode)
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    out, modes = quantize(source), modes | dict.fromkeys(("config.json", "model.safetensors"), expected)
    assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.parametrize(
    ("content", "message"),
    [('[{"path": "../in", "type": "a.B"}]', "a module outside the model's folder"), ("[1]", "not a list of modules")],
)
def test_a_bad_list_of_modules_is_refused(source, tmp_path, content, message):  # noqa: F811
    (source / "modules.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        quantize_checkpoint(source, tmp_path / "out")


def test_only_the_models_own_files_are_downloaded(source, tmp_path, monkeypatch):  # noqa: F811
    def download(name, revision, allow_patterns):
        for each in listing(source):
            if any(fnmatch(each, pattern) for pattern in allow_patterns):
                (tmp_path / "0a1b" / each).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / each, tmp_path / "0a1b" / each)
        return tmp_path / "0a1b"

    fill(source, OWN | {"README.md": "", "original/consolidated.pth": "", "consolidated.safetensors": ""})
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    tree = [SimpleNamespace(path=name) for name in listing(source)]
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda name, revision: {"0a1b": tree}[revision])
    outcome = quantize_checkpoint("someone/model", tmp_path / "out")
    assert listing(tmp_path / "out") == listing(tmp_path / "0a1b") == WRITTEN | OWN.keys()
    assert outcome.other_files == ["README.md", "consolidated.safetensors", "original/"]


def test_a_model_in_the_hubs_cache_is_quantized_offline(source, tmp_path, monkeypatch):  # noqa: F811
    repository, commit = tmp_path / "cache/models--someone--model", "0a1b" * 10
    (source / "README.md").touch()
    shutil.copytree(source, repository / "snapshots" / commit)
    fill(repository, {"refs/main": commit})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert quantize_checkpoint("someone/model", tmp_path / "out").other_files == ["README.md"]
    assert listing(tmp_path / "out") == WRITTEN


@pytest.mark.parametrize("way", ["relative", "absolute", "by the config"])
def test_weights_outside_the_folder_are_refused(tmp_path, way):
    mx.quantize_model(model := build("llama"))
    mx.save_model(model, tmp_path / "mx")
    build("llama").save_pretrained(tmp_path / "plain")
    for name, read in (("mx", mx.load_model), ("plain", lambda folder: quantize_checkpoint(folder, tmp_path / "out"))):
        moved = (tmp_path / name / files.WEIGHTS).replace(tmp_path / files.WEIGHTS)
        place = str(moved) if way == "absolute" else f"../{files.WEIGHTS}"
        if way == "by the config":
            edit(tmp_path / name / files.CONFIG, transformers_weights=place)
        else:
            files.write_json(tmp_path / name / files.INDEX, {"weight_map": {"lm_head.weight": place}})
        with pytest.raises(ValueError, match="outside the model directory"):
            read(tmp_path / name)


def assert_reads_what_transformers_does(folder, out):
    outcome = quantize_checkpoint(folder, out, rounding="rceil")
    mx.quantize_model(theirs := transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert_same_tensors(mx.load_model(out).state_dict(), theirs.state_dict())
    return outcome


def test_an_index_that_an_earlier_save_left_is_passed_over(tmp_path):
    for size in ("40KB", "1GB"):
        build("llama").save_pretrained(tmp_path / "in", max_shard_size=size)
    assert assert_reads_what_transformers_does(tmp_path / "in", tmp_path / "out").other_files == [files.INDEX]


def test_two_sets_of_weights_are_refused(source, tmp_path):  # noqa: F811
    build("llama").save_pretrained(source, max_shard_size="40KB")
    with pytest.raises(ValueError, match="two sets of weights"):
        quantize_checkpoint(source, tmp_path / "out")


def test_the_config_may_name_the_weights(source, tmp_path):  # noqa: F811
    safetensors.torch.save_file(build("llama").state_dict(), source / "newer.safetensors", {"format": "pt"})
    edit(source / files.CONFIG, transformers_weights="newer.safetensors")
    assert assert_reads_what_transformers_does(source, tmp_path / "out").other_files == [files.WEIGHTS]


def test_an_index_may_add_a_draft_layer_to_a_single_file(source, tmp_path):  # noqa: F811
    places = dict.fromkeys(tensors_in(source), files.WEIGHTS) | {"mtp.fc.weight": "mtp.safetensors"}
    safetensors.torch.save_file({"mtp.fc.weight": torch.ones(64, 128)}, source / "mtp.safetensors")
    files.write_json(source / files.INDEX, {"weight_map": places})
    outcome = assert_reads_what_transformers_does(source, tmp_path / "out")
    assert "mtp.fc.weight" in tensors_in(tmp_path / "out") and not outcome.other_files + outcome.other_tensors


def test_each_file_is_opened_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    """Opening parses every name in the file, so doing it for each tensor takes quadratic time."""
    build("qwen3_moe").save_pretrained(tmp_path / "in")
    opened, original = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda path, *a, **k: opened.append(path) or original(path, *a, **k))
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", "nvfp4")
    assert opened == [tmp_path / "in" / files.WEIGHTS]
