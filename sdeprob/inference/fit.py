"""`Fit`: the posterior of a model's parameters.

`Model` imports this module. So what needs NumPyro, pandas, xarray or Matplotlib is imported only when it is used.
"""

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdeprob._runtime.entry import public_class
from sdeprob.laws.display import aligned
from sdeprob.problem.programs import plates_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from sdeprob.inference.posterior import Posterior

_MOST_SHOWN = 12  # entries of one parameter, in the printed summary


@public_class
@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """The posterior that `Model.fit` or `Model.fit_exits` found.

    Attributes:
        model: The model, whose uncertain parameters are now the joint posterior draws. Its `x0` is unchanged. A
            parameter in `vary` has the draws of a new series.
    """

    model: Any
    _posterior: "Posterior"

    @property
    def converged(self) -> bool:
        """Whether the chains mixed with no divergence, no mode was left out, and the likelihood passed its checks."""
        return not self._posterior.warnings

    @property
    def method(self) -> str:
        """How the likelihood was computed, and how it was sampled."""
        return f"{self._posterior.peak.target.likelihood.method}; {self._posterior.chains.sampler}"

    @cached_property
    def current(self) -> Any:
        """`model`, started at the last observation, with what is hidden there drawn jointly with the parameters.

        Its horizon and dates count from then on, unless its dynamics read `t`: it then starts at that observation's
        own time. For a panel it is a dict, with a model for each series that has that series' parameters.
        """
        from sdeprob.inference.current import current_models

        return current_models(self.model, self._posterior)

    def to_arviz(self) -> Any:
        """Returns the groups `posterior`, `sample_stats`, `log_likelihood`, `observed_data` and `posterior_predictive`.

        The last three have the variable `states`: each observation but a series' first, given those before. For exits
        they have `time` and `ending`, and `log_likelihood` has `exits`. Where hidden states were sampled there is no
        `log_likelihood`, since it would not be that of the data.
        """
        from sdeprob.inference.export import posterior_to_arviz

        return posterior_to_arviz(self._posterior, self.method, dict(plates_of(self.model.params)))

    def plot(self, *, ax: "Axes | None" = None, label: str | None = None) -> "Figure":
        """Plots the one-step residuals, which are independent standard normals if the model is right.

        It shows them in order, and beside that against normal quantiles. With `ax` it draws only the second.
        """
        from sdeprob.inference.plots import plot_residuals

        return plot_residuals(self._posterior, ax, label)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fit through cloudpickle, since a model's functions are usually lambdas, which pickle refuses."""
        import cloudpickle

        return _unpickled, (cloudpickle.dumps((self.model, self._posterior)),)

    def __repr__(self) -> str:
        data = self._posterior.data
        count = len(data.rows) + data.unpredicted
        title = f"Fit to {count} observations, {'converged' if self.converged else 'NOT converged'}"
        table = ["  " + line for line in aligned(self._summary_rows())]
        return "\n".join([title, *table, f"method  {self.method}"])

    def _summary_rows(self) -> list[list[str]]:
        """Returns a header, and a row of figures for each entry of each of the posterior's variables."""
        rows = [["", "mean", "sd", "5%", "95%"]]
        for name, values in self._posterior.chains.params.items():
            # The axes are `[chain, draw, ...]`. Of the variables that `vary` adds, a spread has no further axis, and
            # the series' values have one, whose entries are labelled by the series' names.
            is_by_series = name not in self.model.params and values.ndim == 3
            for index in list(np.ndindex(values.shape[2:]))[:_MOST_SHOWN]:
                subscript = [self._posterior.data.series_names[index[0]]] if is_by_series else list(index)
                label = f"{name}{subscript}" if index else name
                draws = values[:, :, *index]
                figures = (draws.mean(), draws.std(), *np.quantile(draws, [0.05, 0.95]))
                rows.append([label, *(f"{figure:.4g}" for figure in figures)])
        return rows


def _unpickled(contents: bytes) -> Fit:
    with jax.enable_x64(True):  # JAX would otherwise restore its arrays in float32
        return Fit(*pickle.loads(contents))
