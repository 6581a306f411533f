"""The files that belong to a model beside its weights and config. A folder may hold anything, so each must be known."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mx_kernels.models import files
from mx_kernels.models.names import transformers

_TOKENIZER, _MODULES, _ROUTER = "tokenizer_config.json", "modules.json", "router_config.json"
_SETTINGS = (_TOKENIZER, "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_PROCESSING = (
    *_SETTINGS,
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json", "tiktoken.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("added_tokens.json", "special_tokens_map.json", "audio_tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_LICENCES = tuple(
    stem + ending
    for stem in ("LICENSE", "LICENCE", "LICENSE-MODEL", "LICENSE-CODE", "MODEL_LICENSE", "NOTICE", "USE_POLICY")
    for ending in ("", ".txt", ".md")
)
_AT_THE_TOP = (
    *(files.GENERATION, "custom_generate/generate.py", "custom_generate/requirements.txt", *_LICENCES),
    *(_MODULES, "config_sentence_transformers.json", "sentence_*_config.json", _ROUTER),
    *(f"{folder}{name}" for folder in ("", "*tokenizer/", "*processor/") for name in _PROCESSING),
)
_IN_A_MODULE = (files.CONFIG, "*_config.json", files.WEIGHTS, "pytorch_model.bin", *_PROCESSING)
"""What sentence-transformers keeps in the folder of a pooling, a projection or another of its modules."""
_TEXT = (".json", ".jinja", ".txt", ".py")


def _settings(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(each)


def _code(folder: Path, references: Iterable[str]) -> Iterator[str]:
    """The files of classes named as ``module.Class``, those that they import, and the vocabularies that they name."""
    from transformers.dynamic_module_utils import get_relative_imports

    pending = [f"{each.rpartition('.')[0].replace('.', '/')}.py" for each in references if "--" not in each]
    seen = set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        yield name
        if _is_inside(name) and (path := folder / name).is_file():
            pending += (str(Path(name).parent / f"{each.replace('.', '/')}.py") for each in get_relative_imports(path))
            for table in re.findall(r"(?i)vocab_files_names\s*=\s*{(.*?)}", path.read_text("utf-8-sig"), re.DOTALL):
                yield from re.findall(r""":\s*["']([^"']+)""", table)


def _vocabularies(settings: dict[str, Any]) -> Iterator[str]:
    yield from _strings(settings.get("fast_tokenizer_files"))
    with contextlib.suppress(ImportError):  # The class needs sentencepiece, whose files are among the usual ones.
        tokenizer = getattr(transformers(), str(settings.get("tokenizer_class")).removesuffix("Fast"), None)
        yield from getattr(tokenizer, "vocab_files_names", {}).values()


def _modules(folder: Path) -> list[dict[str, Any]]:
    if not (path := folder / _MODULES).is_file():
        return []
    try:
        return [{"path": str(each["path"]), "type": str(each["type"])} for each in json.loads(path.read_bytes())]
    except (KeyError, TypeError, ValueError) as problem:
        raise ValueError(f"{path} is not a list of modules, each with a path and a type: {problem!r}") from None


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def patterns(folder: Path) -> list[str]:
    """The usual names, and those that the model's own files give."""
    modules, settings = _modules(folder), [_settings(folder / name) for name in (files.CONFIG, *_SETTINGS)]
    places = [Path(each["path"]) for each in modules]
    for place in places:  # This grows: a router's modules are in folders of their own.
        if not _is_inside(str(place)):
            raise ValueError(f"{folder / _MODULES} has a module outside the model's folder: {place}")
        places += (place / name for name in _settings(folder / place / _ROUTER).get("types", ()) if Path(name).parts)
    references = [*_strings([each.get("auto_map") for each in settings]), *(each["type"] for each in modules)]
    named = [*_code(folder, [*references, "custom_generate.generate.generate"]), *_vocabularies(settings[1])]
    in_modules = [str(place / name) for place in places if place.parts for name in _IN_A_MODULE]
    return [*_AT_THE_TOP, *in_modules, *filter(_is_inside, named)]


def _is_what_it_seems(folder: Path, path: Path) -> bool:
    """A link may stay in the folder, or lead to the Hub's cache or to another model's file of the same name."""
    target = path.resolve()
    return (
        target.is_relative_to(folder.resolve()) or "blobs" in target.parts or target.name == path.name != files.CONFIG
    )


def own(folder: Path) -> list[Path]:
    found = {path for pattern in patterns(folder) for path in folder.glob(pattern) if path.is_file()}
    return sorted(
        path
        for path in found - {folder / files.CONFIG, folder / files.WEIGHTS, folder / files.INDEX}
        if _is_what_it_seems(folder, path) and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def others(checkpoint: str | os.PathLike[str], folder: Path, taken: Iterable[Path]) -> list[str]:
    """The names of all other files in a folder or a Hub repository. A folder that gave nothing is named whole."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    used = {each for path in taken for each in (path.relative_to(folder), *path.relative_to(folder).parents)}
    inner = (folder / each for each in used if (folder / each).is_dir())
    found = [(path.relative_to(folder), path.is_dir()) for each in inner for path in each.iterdir()]
    if not files.is_local(checkpoint):
        with contextlib.suppress(CachedRepoTreeNotFoundError):  # Offline, the cached files are all that is known.
            paths = [Path(each.path) for each in get_cached_repo_tree(os.fspath(checkpoint), revision=folder.name)]
            found += [(each, each != path) for path in paths for each in (path, *path.parents) if each.parent in used]
    return sorted({f"{path}{'/' * is_folder}" for path, is_folder in found if path not in used})


def copy(paths: Iterable[Path], source: Path, target: Path) -> None:
    """No copy can be read by anyone whom the original's mode keeps out."""
    for path in paths:
        name = path.relative_to(source)
        for parent in reversed(name.parents):
            (target / parent).mkdir((source / parent).stat().st_mode & 0o777 | 0o700, exist_ok=True)
        (target / name).touch(path.stat().st_mode & 0o666 | 0o600, exist_ok=False)
        content = path.read_bytes()
        (target / name).write_bytes(content.removeprefix(codecs.BOM_UTF8) if name.suffix in _TEXT else content)
