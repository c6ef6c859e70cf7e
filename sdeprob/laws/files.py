"""The netCDF file format, which docs/results.md describes."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction

FORMAT_VERSION = 1
_DIAGNOSTIC = "diagnostics_"

Variables = Mapping[str, tuple[list[str], np.ndarray]]


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def law_arrays(law: QuantileFunction, batch: list[str]) -> dict[str, tuple[list[str], np.ndarray]]:
    cells = [*batch, "cell"]
    return {"edges": ([*batch, "edge"], law.edges), "low": (cells, law.low), "high": (cells, law.high)}


def estimate_arrays(estimate: Estimate) -> Variables:
    batch = [f"start_{axis}" for axis in range(len(estimate.shape))]
    return {
        **law_arrays(estimate.law, batch),
        "bias": ([*batch, "source", "cell"], estimate.bias),
        "error": (batch, estimate.error),
        "converged": (batch, estimate.converged.astype(np.int8)),
        "starts": ([*batch, "component"], estimate.starts),
        **({} if estimate.draws is None else {"draws": ([*batch, "draw"], estimate.draws)}),
        **({} if estimate.particles is None else {"particles": ([*batch, "particle"], estimate.particles)}),
    }


def estimate_from(contents: Contents) -> Estimate:
    arrays = contents.arrays
    return Estimate(
        law=QuantileFunction(arrays["edges"], arrays["low"], arrays["high"]),
        bias=arrays["bias"],
        error=arrays["error"],
        converged=arrays["converged"].astype(bool),
        draws=arrays.get("draws"),
        starts=arrays["starts"],
        names=tuple(contents.header["names"]),
        particles=arrays.get("particles"),
    )


def diagnostic_arrays(contents: Contents) -> dict[str, np.ndarray]:
    arrays = contents.arrays.items()
    return {name.removeprefix(_DIAGNOSTIC): array for name, array in arrays if name.startswith(_DIAGNOSTIC)}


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

    fields, variables = {"kind": kind, "names": names, "solver": solver._describe(), **extra}, dict(variables)
    if diagnostics is not None:
        described, arrays = diagnostics._stored()
        fields["diagnostics"] = {"kind": type(diagnostics).__name__, **described}
        for name, array in arrays.items():
            variables[_DIAGNOSTIC + name] = ([f"{name}_{axis}" for axis in range(np.ndim(array))], np.asarray(array))
    header = json.dumps(fields)
    checksum = _checksum(header, {name: array for name, (_, array) in variables.items()})
    dataset = xr.Dataset(variables, attrs={"sdeprob_format": FORMAT_VERSION, "header": header, "sha256": checksum})
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}.nc")
    try:
        dataset.to_netcdf(draft, engine="h5netcdf")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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
        digest.update(np.ascontiguousarray(arrays[name], "<f8").data)
    return digest.hexdigest()
