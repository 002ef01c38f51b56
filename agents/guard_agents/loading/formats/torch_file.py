"""torch.save files: the zip archive, whose CRCs torch.load ignores, and the format before torch 1.6."""

import io
import pickle
import struct
import zipfile
from typing import IO, Any

from guard.errors import CheckpointError
from guard_agents.loading.formats.pickles import read_pickle, simplify
from guard_agents.loading.formats.source import OpenCheckpoint
from guard_agents.loading.formats.spans import Span
from guard_agents.loading.formats.torch_tensors import Storage, TensorBuilders, storage_dtype

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MOST_DEFLATE_RATIO = 1100


def read_torch_zip(file: IO[bytes], size: int, name: str) -> OpenCheckpoint:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise CheckpointError(
            f"{name} is truncated or damaged: its zip directory is missing ({error})"
        ) from None
    entries = archive.infolist()
    has_crcs = any(entry.CRC for entry in entries)  # torch can be told to skip them
    spans = {
        entry.filename.partition("/")[2]: _span(archive, entry, file, size, has_crcs) for entry in entries
    }
    if "constants.pkl" in spans:
        raise CheckpointError(
            f"{name} is a TorchScript program, which holds code. If you trust it, "
            "save torch.jit.load(path).state_dict() and load that"
        )
    if "data.pkl" not in spans:
        raise CheckpointError(f"{name} is a zip archive without data.pkl: damaged, or not from torch.save")
    if "byteorder" in spans and _content(spans["byteorder"]) != b"little":
        raise CheckpointError(f"{name} was saved on a big-endian machine, which is not supported")

    def storage(reference: tuple[Any, ...]) -> Storage:
        _, storage_class, key, *_ = reference
        if f"data/{key}" not in spans:
            raise CheckpointError(f"{name} is damaged: its record data/{key} is missing")
        return Storage(spans[f"data/{key}"], storage_dtype(storage_class))

    def verify_rest() -> None:
        for span in spans.values():
            span.verify()

    tree = read_pickle(io.BytesIO(_content(spans["data.pkl"])), TensorBuilders().allowed(), storage)
    return OpenCheckpoint("torch.save", simplify(tree), verify_rest)


def _span(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, file: IO[bytes], size: int, has_crc: bool
) -> Span:
    name = f"record {entry.filename}"
    stored = entry.compress_type == zipfile.ZIP_STORED
    most = entry.compress_size * (1 if stored else _MOST_DEFLATE_RATIO)
    if not 0 <= entry.header_offset <= size - entry.compress_size or entry.file_size > most:
        raise CheckpointError(f"{name} is truncated or damaged: it claims more bytes than the file holds")
    if not stored:  # someone has zipped the file again
        return Span(name, archive.open(entry), 0, entry.file_size, entry.CRC)
    file.seek(entry.header_offset)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if magic != ZIP_MAGIC or file.read(name_length).decode(errors="replace") != entry.filename:
        raise CheckpointError(f"{name} is damaged: its zip header is wrong")
    return Span(name, file, file.tell() + extra_length, entry.file_size, entry.CRC if has_crc else None)


def _content(span: Span) -> bytes:
    return span.read(0, span.length).numpy().tobytes()


def read_torch_legacy(file: IO[bytes], size: int, name: str) -> OpenCheckpoint:
    """Five pickles, then each storage as a count of elements and their bytes."""
    storages: dict[str, Storage] = {}

    def storage(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":
            return reference[1]
        _, storage_class, key, _, count, view = reference
        if view is not None:
            raise CheckpointError(
                f"{name} holds storage views from before torch 0.4, which are not supported"
            )
        dtype = storage_dtype(storage_class)
        return storages.setdefault(
            key, Storage(Span(f"storage {key}", file, 0, count * dtype.itemsize), dtype)
        )

    try:
        _magic, _protocol, _system = (read_pickle(file) for _ in range(3))
        tree = read_pickle(file, TensorBuilders().allowed(), storage)
        keys = read_pickle(file)
    except (EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"{name} is truncated or damaged: {error}") from None
    if sorted(keys) != sorted(storages):
        raise CheckpointError(f"{name} is damaged: its list of storages is wrong")
    for key in keys:
        span, count = storages[key].span, int.from_bytes(file.read(8), "little")
        span.start = file.tell()
        if span.start + span.length > size:
            raise CheckpointError(f"{name} is truncated: it claims more bytes than the file holds")
        if count * storages[key].dtype.itemsize != span.length:
            raise CheckpointError(f"{name} is truncated or damaged: {span.name} has the wrong size")
        file.seek(span.start + span.length)
    return OpenCheckpoint("torch.save (legacy)", simplify(tree), lambda: None)
