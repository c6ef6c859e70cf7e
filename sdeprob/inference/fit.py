"""`Fit`: the posterior of a model's parameters."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdeprob.arrays import Array
from sdeprob.laws import export
from sdeprob.laws.display import aligned

if TYPE_CHECKING:
    from sdeprob.inference.fitting import Posterior

_MOST_NUMBERS = 2**26  # in a group that has a value for each draw and observation


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """The posterior that `Model.fit` found.

    Attributes:
        model: The model, whose uncertain parameters are now the joint posterior draws. Its `x0` is unchanged.
    """

    model: Any
    _posterior: "Posterior"

    @property
    def converged(self) -> bool:
        """Whether the chains mixed with no divergence, and the likelihood passed its check against simulation."""
        return not self._posterior.warnings

    def to_arviz(self) -> Any:
        """The groups `posterior`, `sample_stats`, `log_likelihood`, `observed_data` and `posterior_predictive`.

        The last three have the variable `states`: each observation but the first, given the one before.
        """
        import xarray as xr

        chains, data, steps, labels, _ = self._posterior
        export.check_names(chains.params, [])
        stride = chains.statistics["lp"].size * data.states.size // _MOST_NUMBERS + 1
        params, statistics = jax.tree.map(lambda array: array[:, ::stride], chains)
        shape = statistics["lp"].shape
        flat = {name: values.reshape(-1, *values.shape[2:]) for name, values in params.items()}
        with jax.enable_x64(True):
            likelihoods, drawn = (
                np.asarray(one).reshape(shape + one.shape[1:]) for one in _pointwise(data, flat, steps)
            )
        sampled, dims, observed = ["chain", "draw"], ["time", "component"], data.states[1:]
        coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), "time": labels[1:]}
        coords["component"] = np.array(data.problem.layout.names)
        if observed.shape[1] == 1:
            dims, observed, drawn = dims[:1], observed[:, 0], drawn[..., 0]
        groups = {
            "posterior": {name: (sampled + export.own_dims(name, one.ndim - 2), one) for name, one in params.items()},
            "sample_stats": {name: (sampled, values) for name, values in statistics.items()},
            "log_likelihood": {"states": ([*sampled, "time"], likelihoods)},
            "observed_data": {"states": (dims, observed)},
            "posterior_predictive": {"states": (sampled + dims, drawn)},
        }
        datasets = {
            group: xr.Dataset(variables, attrs={"inference_library": "sdeprob"}) for group, variables in groups.items()
        }
        return export.wrapped(
            {
                group: one.assign_coords({dim: coords[dim] for dim in coords if dim in one.dims})
                for group, one in datasets.items()
            }
        )

    def __repr__(self) -> str:
        chains, data, *_ = self._posterior
        rows = [["", "mean", "sd", "5%", "95%"]]
        for name, values in chains.params.items():
            for index in list(np.ndindex(values.shape[2:]))[:12]:
                draws = values[(..., *index)]
                figures = (draws.mean(), draws.std(), *np.quantile(draws, [0.05, 0.95]))
                rows.append([name + (str(list(index)) if index else ""), *(f"{figure:.4g}" for figure in figures)])
        title = f"Fit to {len(data.times)} observations, {'converged' if self.converged else 'NOT converged'}"
        return "\n".join([title, *("  " + line for line in aligned(rows))])


@jax.jit
def _pointwise(data: Any, params: dict[str, Array], steps: Array) -> tuple[Array, Array]:
    def one(draw: tuple[dict[str, Array], Array]) -> tuple[Array, Array]:
        moments = data.moments(draw[0], steps)
        normals = jax.random.normal(draw[1], moments.mean.shape)
        return data.log_likelihoods(draw[0], moments), jax.vmap(data.draw)(moments, normals)

    return jax.lax.map(one, (params, jax.random.split(jax.random.key(0), len(jax.tree.leaves(params)[0]))))
