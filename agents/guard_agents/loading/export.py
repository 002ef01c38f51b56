"""`guard.export`: plain safetensors, which load with `strict=True` and no guard installed."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrize

from guard.errors import CheckpointError, UsageError
from guard.records.base import new_id
from guard.system.paths import user_path
from guard.text.progress import SlowWork
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.contents import CheckpointContents
from guard_agents.loading.findings import Severity, some
from guard_agents.loading.folders import resolve
from guard_agents.loading.formats.detect import open_checkpoint
from guard_agents.loading.formats.files import parsing
from guard_agents.loading.formats.source import LazyTensor, OpenCheckpoint
from guard_agents.loading.health import judge_values
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.plain import main_model, plain_weights
from guard_agents.loading.tensor_stats import stats_of
from guard_agents.loading.weight_forms import Weight, fold
from guard_agents.model.engines import partition_of
from guard_agents.tensors.names import join
from guard_agents.tensors.shards import is_sharded
from guard_agents.tensors.subclasses import is_packed, is_wrapper
from guard_agents.torch_internals.state_dicts import EXTRA_STATE, PACKED_PARAMS

logger = logging.getLogger(__name__)

_NOT_TENSORS = (EXTRA_STATE, PACKED_PARAMS)


def export(
    source: nn.Module | str | os.PathLike[str], path: str | os.PathLike[str], *, part: str | None = None
) -> Path:
    """Write a model or a checkpoint without its wrappers and with its pruning made permanent.

    Returns the file, which is `model.safetensors` if `path` is a folder. The source is left as it is.
    Every rank must call it for a sharded model.
    """
    if not isinstance(source, nn.Module):
        return export_checkpoint(source, path, part)[1]
    if any(partition_of(each).numel() != each.numel() for each in source.parameters()):
        raise UsageError("cannot export a model whose weights are partitioned: export its run's folder")
    file, target = _destination(path), LiveModel(source)
    tensors = _require_sound(
        _from_model(target), {key for key, value in target.state.items() if is_packed(value)}
    )
    if not any(map(is_sharded, source.parameters())) or torch.distributed.get_rank() == 0:
        _write(tensors, file)
    return file


def export_checkpoint(
    source: str | os.PathLike[str], path: str | os.PathLike[str], part: str | None
) -> tuple[Folder, Path]:
    """Returns the checkpoint that was chosen, and the file."""
    with SlowWork("exporting") as work:
        return _export_checkpoint(source, path, part, work)


def _export_checkpoint(
    source: str | os.PathLike[str], path: str | os.PathLike[str], part: str | None, work: SlowWork
) -> tuple[Folder, Path]:
    file = _destination(path)
    place, warnings = resolve(source)
    if (
        place.is_local
        and file.exists()
        and Path(place.path).resolve() in (file.resolve(), file.parent.resolve())
    ):
        raise UsageError(f"cannot export {place} onto itself")
    try:
        with open_checkpoint(place) as opened, parsing(place.name):
            warnings += opened.require_loadable()
            tensors = _from_checkpoint(opened, part, work)
    except CheckpointError as error:
        raise type(error)(f"cannot export {place}: {error}") from error.__cause__
    if opened.adapters:
        is_alone = opened.adapters[0].weights is opened.tree["model"]
        what = "holds the adapter alone" if is_alone else "lacks the adapter that lies beside the weights"
        warnings.append(f"the export {what}. For one model, load it and export `model.merge_and_unload()`")
    for warning in warnings:
        logger.warning("%s: %s", place, warning)
    work.now_at(f"writing {file.name}")
    _write(tensors, file)
    logger.info("exported %s to %s", place, file)
    return place, file


def _destination(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise UsageError(f"cannot export to {path}: give a local path")
    file = user_path(path)
    return file / "model.safetensors" if file.is_dir() or os.fspath(path).endswith("/") else file


def _from_model(target: LiveModel) -> dict[str, Any]:
    state = dict(target.state)
    with torch.no_grad():
        for name, module in target.modules.items():
            if parametrize.is_parametrized(module):  # the module computes these itself, whatever they are
                stored = join(name, "parametrizations.")
                state = {key: value for key, value in state.items() if not key.startswith(stored)}
                state |= {join(name, key): value for key, value in _parametrized(module)}
        whole = {key: _gathered(value) for key, value in state.items()}
        plain = {}
        for key, weight in fold(whole).items():
            if target.is_computed(weight):
                plain[key] = weight.compute(target.spectral_dim(key))
            else:
                plain |= {entry.key: entry.value for entry in weight.entries()}
    _warn_of_broken_ties(target.weights, plain)
    return plain


def _gathered(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def _parametrized(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    modes = {each: each.training for each in module.parametrizations.modules()}
    module.parametrizations.eval()  # in training, reading a spectral-normed weight changes its state
    try:
        yield from ((name, getattr(module, name)) for name in module.parametrizations)
    finally:
        for each, training in modes.items():
            each.training = training


def _from_checkpoint(source: OpenCheckpoint, part: str | None, work: SlowWork) -> dict[str, torch.Tensor]:
    state = main_model(CheckpointContents.of(source.tree), part)[1]
    weights = plain_weights(state, already_unwrapped=source.unwrapped)
    if unknown := [key for key in weights if "parametrizations" in key.split(".")]:
        raise CheckpointError(f"only the model can compute {some(unknown)}: load it, and export the model")
    lazy = {
        key: weight.main.value for key, weight in weights.items() if isinstance(weight.main.value, LazyTensor)
    }
    # An epoch number among the weights is no part of the model, but extra state is.
    wanted, plain = [key for key in weights if key in lazy or key.endswith(_NOT_TENSORS)], {}
    for done, key in enumerate(wanted):
        work.advance(done, len(wanted), "the tensors read")
        plain[key] = weights[key].compute()
    work.now_at("checking the values")
    source.verify_rest()
    _warn_of_broken_ties(weights, plain)
    return _require_sound(plain, {key for key, tensor in lazy.items() if tensor.may_be_non_finite})


def _warn_of_broken_ties(weights: Mapping[str, Weight], plain: Mapping[str, Any]) -> None:
    first_use: dict[int, str] = {}
    for key, weight in weights.items():
        if isinstance(plain.get(key), torch.Tensor):
            twin = first_use.setdefault(id(weight.main.value), key)
            if twin != key and not torch.equal(plain[twin], plain[key]):
                logger.warning(
                    "%s and %s are tied but pruned differently: untie them to load this", twin, key
                )


def _require_sound(state: Mapping[str, Any], excused: set[str] | None = None) -> dict[str, torch.Tensor]:
    if others := [
        key
        for key, value in state.items()
        if not isinstance(value, torch.Tensor) or value.is_quantized or is_wrapper(value)
    ]:
        raise CheckpointError(f"safetensors holds only plain tensors, and so cannot hold {some(others)}")
    if hollow := [key for key, value in state.items() if value.is_meta or nn.parameter.is_lazy(value)]:
        raise CheckpointError(f"{some(hollow)} have no values yet")
    tensors, storages = {}, set()
    for key, value in state.items():
        tensor = value.detach().to_dense().cpu().contiguous()
        for finding in judge_values(key, stats_of(LazyTensor.of(tensor)), excused=key in (excused or ())):
            if finding.severity is Severity.ERROR:
                raise CheckpointError(str(finding))
        # A tied weight is written under each of its names, or a strict load would miss one.
        tensors[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return tensors


def _write(tensors: dict[str, torch.Tensor], file: Path) -> None:
    draft = file.with_name(f".{file.name}.{new_id()}.draft")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave the file readable by its owner alone
        safetensors.torch.save_file(tensors, draft, metadata={"format": "pt"})
        draft.chmod(mode)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(file)
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write {file}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
