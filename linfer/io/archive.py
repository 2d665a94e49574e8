"""Saved models: a zip archive of one JSON document and some NumPy arrays. See docs/saving.md."""

from __future__ import annotations

import io
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LinferError
from .codec import Decoder, Encoder
from .migrations import MIGRATIONS

FORMAT_VERSION = 3


def write_archive(path: str | os.PathLike[str], model: Any) -> None:
    """Save ``model`` to ``path`` atomically, through a temporary file, so a failure leaves an existing file intact."""
    encoder = Encoder()
    document = {"format": "linfer", "version": FORMAT_VERSION, "model": encoder(model)}
    target = Path(path).expanduser().resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save the model: the directory {str(target.parent)!r} does not exist.")
    try:
        with open(temporary_path, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(
                    zipfile.ZipInfo("model.json"), json.dumps(document), zipfile.ZIP_DEFLATED, compresslevel=1
                )
                for name, array in encoder.arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_archive(
    path: str | os.PathLike[str], functions: Mapping[str, Any] | Iterable[Any], build: Callable[[Any], Any]
) -> Any:
    """Decode the model saved at ``path``, migrating older formats, and return ``build(model)``.

    ``functions`` supplies the user-defined functions and classes that the model references: a mapping by name, or an
    iterable of objects with a ``__name__``.
    """
    user_objects = (
        functions if isinstance(functions, Mapping) else {getattr(item, "__name__", ""): item for item in functions}
    )
    content = io.BytesIO(Path(path).expanduser().read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            document = json.loads(archive.read("model.json"))
            if document["version"] > FORMAT_VERSION:
                raise LinferError(
                    f"{str(path)!r} has format version {document['version']}, and this linfer reads up to "
                    f"{FORMAT_VERSION}. Upgrade linfer."
                )
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name[:-4]: np.load(io.BytesIO(archive.read(name)), allow_pickle=False) for name in members}
        for version in range(document["version"], FORMAT_VERSION):
            document = MIGRATIONS[version](document)
        return build(Decoder(arrays, user_objects)(document["model"]))
    except LinferError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise LinferError(
            f"{str(path)!r} is damaged, or is not a model that linfer saved ({error}). Restore it, or save the "
            "model again."
        ) from error
