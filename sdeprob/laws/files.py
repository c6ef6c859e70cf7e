"""The netCDF file format, which docs/results.md describes."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdeprob.laws.estimate import ByDraw, Estimate, Parts
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Sample

FORMAT_VERSION = 2
DIAGNOSTICS = "diagnostics_"

Variables = Mapping[str, tuple[list[str], np.ndarray]]


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def law_arrays(law: QuantileFunction, batch: list[str]) -> dict[str, tuple[list[str], np.ndarray]]:
    cells = [*batch, "cell"]
    return {"edges": ([*batch, "edge"], law.edges), "low": (cells, law.low), "high": (cells, law.high)}


def estimate_contents(estimate: Estimate) -> tuple[Variables, dict[str, Any]]:
    """The variables, and what the header holds of the rest."""
    batch = [f"start_{axis}" for axis in range(len(estimate.shape))]
    sample = estimate.sample
    by_draw = estimate.by_draw
    arrays = {
        "bias": (["source", "cell"], estimate.bias),
        "error": ([], estimate.error),
        "converged": ([], estimate.converged.astype(np.int8)),
        "starts": (["component"], estimate.starts),
        "unfinished": ([], estimate.unfinished),
        "error_unit": ([], estimate.error_unit),
        "draws": (["draw"], estimate.draws),
        "particles": (["particle"], estimate.particles),
        "replicates": (["replicate", "replicate_cell"], sample and sample.replicates),
        "draw_cells": (["parameter_draw", "draw_cell"], by_draw and by_draw.cells),
        "parameter_share": ([], by_draw and by_draw.share),
    }
    params = by_draw.params if by_draw else {}
    for number, values in enumerate(params.values()):  # a user's name may not be one that netCDF allows
        own = [f"parameter_{number}_{axis}" for axis in range(values.ndim - len(batch) - 1)]
        arrays[f"parameter_{number}"] = (["parameter_draw", *own], values)
    variables = {name: (batch + dims, array) for name, (dims, array) in arrays.items() if array is not None}
    header: dict[str, Any] = {"count": estimate.draw_count, "target": estimate.target, "params": list(params)}
    if parts := estimate.parts:
        header["parts"] = []
        variables["coarse_parts"] = ([*batch, "part", "coarse_draw"], parts.coarse)
        for number, (name, one) in enumerate(zip(parts.names, parts.estimates, strict=True)):
            own_variables, own_header = estimate_contents(one)
            header["parts"].append({"name": name, **own_header})
            variables |= with_own_dimensions({f"part_{number}_{key}": one for key, (_, one) in own_variables.items()})
    return law_arrays(estimate.law, batch) | variables, header


def estimate_from(contents: Contents) -> Estimate:
    header, arrays = contents
    count = header.get("count") or ("draws" in arrays and arrays["draws"].shape[-1])
    params = {name: arrays[f"parameter_{number}"] for number, name in enumerate(header.get("params", ()))}
    was_cut = "until" in (header["solver"] or {}).get("arguments", {})  # format 1 does not say how many paths were
    listed = header.get("parts", ())
    shared = {"names": header["names"], "solver": None}
    each = (Contents(shared | own, under(f"part_{number}_", arrays)) for number, own in enumerate(listed))
    names = tuple(own["name"] for own in listed)
    estimates = tuple(map(estimate_from, each))
    return Estimate(
        parts=Parts(names, estimates, arrays["coarse_parts"]) if listed else None,
        law=QuantileFunction(arrays["edges"], arrays["low"], arrays["high"]),
        bias=arrays["bias"],
        error=arrays["error"],
        converged=arrays["converged"].astype(bool),
        draws=arrays.get("draws"),
        starts=arrays["starts"],
        names=tuple(header["names"]),
        particles=arrays.get("particles"),
        sample=Sample(count, arrays.get("replicates")) if count else None,
        by_draw=ByDraw(params, arrays["draw_cells"], arrays["parameter_share"]) if params else None,
        target=header.get("target"),
        unfinished=arrays.get("unfinished", np.nan * arrays["error"] if was_cut else None),
        error_unit=arrays.get("error_unit"),
    )


def with_own_dimensions(arrays: Mapping[str, Any]) -> Variables:
    return {
        name: ([f"{name}_{axis}" for axis in range(np.ndim(array))], np.asarray(array))
        for name, array in arrays.items()
    }


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def write(
    path: str | os.PathLike[str],
    kind: str,
    variables: Variables,
    names: tuple[str, ...],
    solver: Any,
    diagnostics: Any = None,
    extra: Mapping[str, Any] = {},
) -> None:
    import xarray as xr

    fields = {"kind": kind, "names": names, "solver": None if solver is None else solver._describe(), **extra}
    variables = dict(variables)
    if diagnostics is not None:
        described, arrays = diagnostics._stored()
        fields["diagnostics"] = {"kind": type(diagnostics).__name__, **described}
        variables |= with_own_dimensions({DIAGNOSTICS + name: array for name, array in arrays.items()})
    header = json.dumps(fields)
    checksum = _checksum(header, {name: array for name, (_, array) in variables.items()})
    dataset = xr.Dataset(variables, attrs={"sdeprob_format": FORMAT_VERSION, "header": header, "sha256": checksum})
    with replacing(path) as draft:
        dataset.to_netcdf(draft, engine="h5netcdf")


def read(path: str | os.PathLike[str]) -> Contents:
    import xarray as xr

    with open(path, "rb") as stream:
        try:
            dataset = xr.load_dataset(stream, engine="h5netcdf")
        except Exception as error:  # HDF5 reports damage with many types of exception
            raise ValueError(f"{path} is damaged, or is not a netCDF file: {error}") from error
    version = dataset.attrs.get("sdeprob_format")
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{path} was not saved by sdeprob, or is damaged: it has no format version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this sdeprob reads up to {FORMAT_VERSION}: upgrade sdeprob."
        )
    arrays = {str(name): variable.values for name, variable in dataset.data_vars.items()}
    header = str(dataset.attrs.get("header"))
    if _checksum(header, arrays) != dataset.attrs.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return Contents(json.loads(header), arrays)


def _checksum(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(f"{name}{np.shape(arrays[name])}".encode())
        for part in np.array_split(np.ravel(arrays[name]), np.size(arrays[name]) // 2**22 + 1):
            digest.update(np.ascontiguousarray(part, "<f8").data)
    return digest.hexdigest()


# MERGED:
# Writing a file without destroying or exposing the one that it replaces.


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that a write would replace, or an error if it must not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot save to {path}, which is a folder or a device: give a file's name.")
    # A rename needs no leave to write the file itself, and nor does root.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"Cannot save to {path}, which is read-only: give another path, or make it writable.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot save to {path}: the folder {target.parent} is read-only.")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which takes the file's place once it is whole. It has the file's permissions throughout."""
    target = writable(path)
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        if target.exists():
            _copy_permissions(target, draft)
        yield draft
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, draft: Path) -> None:
    old = source.stat()
    new = draft.stat()
    for owner, group in {(-1, old.st_gid), (old.st_uid, -1)} - {(-1, new.st_gid), (new.st_uid, -1)}:
        with contextlib.suppress(PermissionError):
            os.chown(draft, owner, group)
    shutil.copystat(source, draft)
    if draft.stat().st_gid != old.st_gid:  # another group must not gain the old one's access
        draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
