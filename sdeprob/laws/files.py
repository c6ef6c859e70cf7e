"""Saving and loading: the netCDF format that docs/file-format.md describes.

A file holds named arrays, a JSON header for everything else, and a checksum of both. It is written as a draft and then
renamed, so a save neither destroys nor exposes the file that it replaces.
"""

import hashlib
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.method import Method
from sdeprob._runtime.replacement import replacing, writable
from sdeprob.laws.estimate import ConditionalLaws, Estimate, Parts
from sdeprob.laws.measured_tails import MeasuredTails
from sdeprob.laws.quantiles import Numbers, QuantileFunction
from sdeprob.laws.statistics import Sample

FORMAT_VERSION = 3
DIAGNOSTICS = "diagnostics_"  # the prefix of the arrays that belong to a solver's diagnostics
_CHECKSUM_CHUNK = 2**22  # numbers that are converted to float64 at a time, which bounds the memory of the copy
_HDF5_SIGNATURE = b"\x89HDF"  # the first bytes of a netCDF file

Variable: TypeAlias = tuple[list[str], Array]  # the names of an array's dimensions, and the array
Variables: TypeAlias = Mapping[str, Variable]


class Contents(NamedTuple):
    """What a file holds: its parsed JSON header, and its arrays by name."""

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def law_arrays(law: QuantileFunction, batch: list[str]) -> dict[str, Variable]:
    """Returns the three variables that store a batch of laws, whose leading dimensions have the names `batch`."""
    return {
        "edges": ([*batch, "edge"], law.edges),
        "low": ([*batch, "cell"], law.low),
        "high": ([*batch, "cell"], law.high),
    }


def estimate_contents(estimate: Estimate) -> tuple[Variables, dict[str, Any]]:
    """Returns the variables that store an estimate, and the header's entries for what is no array.

    `estimate_from` is its inverse.
    """
    batch_dims = [f"start_{axis}" for axis in range(len(estimate.shape))]
    variables = law_arrays(estimate.law, batch_dims)

    def add(name: str, dims: list[str], array: Array | None) -> None:
        """Stores an array, if there is one, whose dimensions after the batch's have these names."""
        if array is not None:
            variables[name] = (batch_dims + dims, array)

    add("bias", ["source", "cell"], estimate.bias)
    add("error", [], estimate.error)
    add("converged", [], estimate.converged.astype(np.int8))
    add("starts", ["component"], estimate.starts)
    add("unfinished", [], estimate.unfinished)
    add("error_unit", [], estimate.error_unit)
    add("draws", ["draw"], estimate.draws)
    add("particles", ["particle"], estimate.particles)
    header: dict[str, Any] = {"count": estimate.draw_count, "target": estimate.target, "params": []}
    if estimate.sample is not None:
        add("replicates", ["replicate", "replicate_cell"], estimate.sample.replicates)
        if estimate.sample.tails is not None:
            add("tail_limits", ["tail"], estimate.sample.tails.limits)
            add("tail_bars", ["tail", "edge"], estimate.sample.tails.bars)

    # Parameters and parts are stored by number, since a user's name may not be one that netCDF allows.
    if estimate.by_draw is not None:
        add("draw_cells", ["parameter_draw", "draw_cell"], estimate.by_draw.cells)
        add("parameter_share", [], estimate.by_draw.share)
        header["params"] = list(estimate.by_draw.params)
        header["plates"] = dict(estimate.by_draw.plates)
        for number, values in enumerate(estimate.by_draw.params.values()):
            parameter_dims = [f"parameter_{number}_{axis}" for axis in range(values.ndim - len(batch_dims) - 1)]
            add(f"parameter_{number}", ["parameter_draw", *parameter_dims], values)
    if estimate.parts is not None:
        add("coarse_parts", ["part", "coarse_draw"], estimate.parts.coarse)
        part_variables, header["parts"] = _parts_contents(estimate.parts)
        variables.update(part_variables)
    return variables, header


def _parts_contents(parts: Parts) -> tuple[Variables, list[dict[str, Any]]]:
    """Returns the variables of all the parts' estimates, with the prefix `part_K_`, and a header for each part."""
    arrays: dict[str, Array] = {}
    headers = []
    for number, (name, estimate) in enumerate(zip(parts.names, parts.estimates, strict=True)):
        variables, header = estimate_contents(estimate)
        arrays |= {f"part_{number}_{key}": array for key, (_, array) in variables.items()}
        headers.append({"name": name, **header})
    return with_own_dimensions(arrays), headers


def estimate_from(contents: Contents) -> Estimate:
    """Returns the estimate that a file of any format holds.

    Any format means any version up to `FORMAT_VERSION`. Entries that a file may lack are read with `get`.
    """
    header, arrays = contents
    draw_count = header.get("count")
    # Where the header has no count, the stored draws give it. The header comes first, since a very large sample keeps
    # only its first draws.
    if not draw_count and "draws" in arrays:
        draw_count = arrays["draws"].shape[-1]

    unfinished = arrays.get("unfinished")
    solver = header["solver"] or {}
    if unfinished is None and "until" in solver.get("arguments", {}):
        unfinished = np.nan * arrays["error"]  # paths were cut, and format 1 does not say how many

    tails = MeasuredTails(arrays["tail_limits"], arrays["tail_bars"]) if "tail_bars" in arrays else None
    return Estimate(
        law=QuantileFunction(arrays["edges"], arrays["low"], arrays["high"]),
        bias=arrays["bias"],
        error=arrays["error"],
        converged=arrays["converged"].astype(bool),
        draws=arrays.get("draws"),
        starts=arrays["starts"],
        names=tuple(header["names"]),
        particles=arrays.get("particles"),
        sample=Sample(draw_count, arrays.get("replicates"), tails) if draw_count else None,
        by_draw=_by_draw_from(contents),
        target=header.get("target"),
        unfinished=unfinished,
        error_unit=arrays.get("error_unit"),
        parts=_parts_from(contents),
    )


def _by_draw_from(contents: Contents) -> ConditionalLaws | None:
    """Returns the laws given each draw of the uncertain parameters, or `None` if the file has none."""
    header, arrays = contents
    if not header.get("params"):
        return None
    params: dict[str, Array] = {name: arrays[f"parameter_{number}"] for number, name in enumerate(header["params"])}
    plates = tuple((name, tuple(dims)) for name, dims in header.get("plates", {}).items())
    return ConditionalLaws(params, arrays["draw_cells"], arrays["parameter_share"], plates)


def _parts_from(contents: Contents) -> Parts | None:
    """Returns the parts of the return, or `None` if the file has none."""
    header, arrays = contents
    if not header.get("parts"):
        return None
    names = []
    estimates = []
    for number, part_header in enumerate(header["parts"]):
        full_header = {"names": header["names"], "solver": None, **part_header}
        names.append(part_header["name"])
        estimates.append(estimate_from(Contents(full_header, under(f"part_{number}_", arrays))))
    return Parts(tuple(names), tuple(estimates), arrays["coarse_parts"])


def with_own_dimensions(arrays: Mapping[str, Numbers]) -> dict[str, Variable]:
    """Returns the arrays as variables that share no dimension, so that their shapes need not agree."""
    variables: dict[str, Variable] = {}
    for name, values in arrays.items():
        array = np.asarray(values)
        variables[name] = ([f"{name}_{axis}" for axis in range(array.ndim)], array)
    return variables


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays whose names start with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def write(
    path: str | os.PathLike[str],
    kind: str,
    variables: Variables,
    names: tuple[str, ...],
    solver: Method | None,
    diagnostics: Any = None,
    extra: Mapping[str, Any] = {},
) -> None:
    """Writes a file. If that fails, an older file at the path stays whole.

    Args:
        kind: What `load` is to make of it: `"returns"`, `"field"` or `"agent"`.
        names: The names of the flat state's components.
        solver: The solver or the agent that made the result.
        diagnostics: The solver's `Diagnostics`, if it has any.
        extra: Further entries for the header, which JSON must be able to hold.
    """
    import h5netcdf
    import xarray as xr

    fields = {"kind": kind, "names": names, "solver": None if solver is None else solver._describe(), **extra}
    variables = dict(variables)
    if diagnostics is not None:
        description, arrays = diagnostics._stored()
        fields["diagnostics"] = {"kind": type(diagnostics).__name__, **description}
        variables |= with_own_dimensions({DIAGNOSTICS + name: array for name, array in arrays.items()})
    header = json.dumps(fields)
    checksum = _checksum(header, {name: array for name, (_, array) in variables.items()})
    dataset = xr.Dataset(variables, attrs={"sdeprob_format": FORMAT_VERSION, "header": header, "sha256": checksum})
    check_overwrite(path)
    # HDF5 crashes the process when a write fails, so it writes to memory, and Python writes to the disk.
    contents = io.BytesIO()
    with h5netcdf.File(contents, "w") as file:  # the `to_netcdf` of an older xarray takes only a path
        dataset.dump_to_store(xr.backends.H5NetCDFStore(file))
    with replacing(path) as draft:
        draft.write_bytes(contents.getbuffer())


def check_overwrite(path: str | os.PathLike[str]) -> None:
    """Raises an error if a file with something in it is there, and neither its name nor its first bytes are netCDF's.

    A save may replace an earlier result, but not an unrelated file.
    """
    target = writable(path)
    if not target.exists() or target.stat().st_size == 0 or target.suffix == ".nc":
        return
    with open(target, "rb") as file:
        if file.read(len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE:
            raise FileExistsError(f"Cannot save to {path}, which holds other data: give another path, or delete it.")


def read(path: str | os.PathLike[str]) -> Contents:
    """Returns a file's contents. It raises `ValueError` if the file is damaged, foreign, or of a newer format."""
    import xarray as xr

    with open(Path(path).expanduser(), "rb") as stream:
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


def _checksum(header: str, arrays: Mapping[str, Array]) -> str:
    """Returns the SHA-256 of the header, and of each array's name, shape and values as little-endian float64.

    The conversion makes it independent of the type and the byte order in which netCDF gives an array back.
    """
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        digest.update(f"{name}{array.shape}".encode())
        for chunk in np.array_split(array.ravel(), array.size // _CHECKSUM_CHUNK + 1):
            digest.update(np.ascontiguousarray(chunk, "<f8").data)
    return digest.hexdigest()
