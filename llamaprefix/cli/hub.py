"""Finding the files of a model that is named by its path, or as `OWNER/REPO[:QUANT]`."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llamaprefix.cli.output import failing_as, notes, printable
from llamaprefix.testing import smollm2

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_USUAL_QUANTS = ("Q4_K_M", "Q4_0", "MXFP4", "Q8_0")  # the first that a repository has is taken
_USUAL_PROJECTORS = ("F16", "BF16", "Q8_0")
_NOT_MODELS = re.compile("mmproj|imatrix|^mtp-", re.IGNORECASE)


class ModelFiles(NamedTuple):
    model: Path  # its first part
    mmproj: Path | None = None


def find(name: str) -> ModelFiles:
    """A file comes first, then what was fetched before, and only then the hub."""
    with failing_as(f"can't get {printable(name)}"):
        if Path(name).is_file():
            return ModelFiles(Path(name))
        named = _REPOSITORY.fullmatch(name)
        if named is None or named[1].lower().endswith(".gguf") or Path(name).is_dir():
            raise ValueError(
                "there is no such file; give a GGUF file, or a repository of them on the "
                "Hugging Face Hub as OWNER/REPO[:QUANT]"
            )
        return _fetched_before(*named.groups()) or _fetch(*named.groups())


def demo_model() -> Path:
    notes.print("Using SmolLM2-135M-Instruct (a download of 270 MB the first time)")
    with failing_as("can't fetch SmolLM2 (a GGUF file, or `demo --tiny`, needs no network)"):
        return smollm2()


def _fetched_before(repository: str, quant: str | None) -> ModelFiles | None:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with contextlib.suppress(CacheNotFound):
        cached = (each for each in scan_cache_dir().repos if each.repo_id == repository)
        revisions = [revision for each in cached for revision in each.revisions]
        for revision in sorted(revisions, key=lambda each: -each.last_modified):
            folder = revision.snapshot_path
            names = [each.file_path.relative_to(folder).as_posix() for each in revision.files]
            with contextlib.suppress(ValueError):
                parts, projector = _choose(names, quant)
                return _files(folder / parts[0], folder / projector if projector else None)
    return None


def _fetch(repository: str, quant: str | None) -> ModelFiles:
    """The first part comes last, so a download that was cut short is never taken for whole."""
    from huggingface_hub import hf_hub_download, model_info

    try:
        info = model_info(repository)
    except Exception as error:  # its HTTP client's errors are of no one kind
        raise ValueError(f"the hub did not list it: {str(error).splitlines()[0]}") from error
    parts, projector = _choose([each.rfilename for each in info.siblings or ()], quant)
    paths = {
        name: Path(hf_hub_download(repository, name, revision=info.sha))
        for name in filter(None, [projector, *reversed(parts)])
    }
    return _files(paths[parts[0]], paths.get(projector or ""))


def _choose(names: list[str], quant: str | None) -> tuple[list[str], str | None]:
    """The parts of the model in order, and its projector."""
    ggufs = sorted(name for name in names if name.lower().endswith(".gguf"))
    models = [name for name in ggufs if not _NOT_MODELS.search(PurePosixPath(name).name)]
    firsts = [name for name in models if not (part := _PART.search(name)) or int(part[1]) == 1]
    if not firsts:
        raise ValueError("it has no GGUF file; such a repository's name usually ends with -GGUF")
    first = _first_with(firsts, [quant] if quant else _USUAL_QUANTS)
    if quant and first is None:
        raise ValueError(f"it has no {quant}, only {', '.join(firsts)}")
    parts = [first or firsts[0]]
    if split := _PART.search(parts[0]):
        stem, count = parts[0][: split.start()], int(split[2])
        parts = [f"{stem}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]
    if missing := set(parts) - set(names):
        raise ValueError(f"it lacks {min(missing)}")
    projectors = [name for name in ggufs if "mmproj" in name.lower()]
    return parts, _first_with(projectors, _USUAL_PROJECTORS) or next(iter(projectors), None)


def _first_with(names: list[str], quants: list[str] | tuple[str, ...]) -> str | None:
    """Q4_K must not find Q4_K_M, nor F16 find BF16. Of several, the plainest name wins."""
    for quant in quants:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
        if found := list(filter(pattern.search, names)):
            return min(found, key=len)
    return None


def _files(model: Path, projector: Path | None) -> ModelFiles:
    """A projector for sound alone is of no use here."""
    from gguf import GGUFReader, Keys

    sees = projector and GGUFReader(projector).get_field(Keys.Clip.HAS_VISION_ENCODER)
    return ModelFiles(model, projector if sees and sees.contents() else None)
