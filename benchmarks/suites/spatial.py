"""Exact Gaussian processes and interpolation on 100,000 to 1,000,000 points in space, beside specialised packages."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..isolation import FreshCall, call_in_fresh_process
from ..meters import ONE_RUN_TIME, PEAK_MEMORY
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Speedup, Suite, Workload
from ..peers import in_blocks

GPBOOST, CELERITE, FERREUS = "GPBoost", "celerite2", "ferreus_rbf"
MODULES = {LAZYEIN: "benchmarks.gp_models", GPBOOST: "gpboost", CELERITE: "celerite2", FERREUS: "ferreus_rbf"}

# The model that `simulated` was drawn from, and the extent of its grid.
MEAN, LENGTH, SCALE, NOISE, EXTENT = 44.49105, 4 / 3, 16.40771, 0.05, (4.63, 2.77)
TRAIN_ROWS, TEST_ROWS, MILLION = 105_569, 44_431, 1_000_000
NEIGHBOURS, EVALUATIONS, WAVES = 20, 15, 2000
# ferreus_rbf's exponential kernel, a nugget, and its default residual.
RBF_ROWS, RBF_RATE, RBF_NUGGET, RBF_RESIDUAL, RBF_CHECKED_ROWS = 100_000, 3.0, 1e-3, 1e-6, 2000

Scores = dict[str, float]


class Field(NamedTuple):
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor


def drawn(rows: int, axes: int) -> tuple[Tensor, Tensor]:
    """Uniform points, and nearly a draw from the model: a sum of waves whose frequencies follow its spectrum."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    x = torch.rand(rows, axes, generator=generator, dtype=torch.float64) * torch.tensor(EXTENT[:axes])
    frequencies, phases = draw(WAVES, axes) / draw(WAVES, 1).abs() / LENGTH, 100 * draw(WAVES)
    waves = le.ein(lambda i, k: torch.cos((x[i] * frequencies[k]).sum() + phases[k])).sum(1).evaluate()
    return x, MEAN + math.sqrt(2 * SCALE / WAVES) * waves + math.sqrt(NOISE) * draw(rows)


def _field(name: str, settings: Settings) -> Field:
    """Under `--size`, a random part of the rows."""
    if settings.data is None:
        x, y = drawn(settings.scaled(TRAIN_ROWS + TEST_ROWS), 2)
        is_train = torch.arange(len(x)) < settings.scaled(TRAIN_ROWS)
    else:
        table = np.loadtxt(settings.data / f"{name}.csv.gz", delimiter=",", skiprows=1)
        kept = np.sort(np.random.default_rng(0).permutation(len(table))[: settings.scaled(len(table))])
        x, y, is_train = (torch.from_numpy(table[kept, columns]) for columns in (slice(2), 2, 3))
    return Field(x[is_train == 1], y[is_train == 1], x[is_train == 0], y[is_train == 0])


def _workload(calls: dict[str, Callable[[], Any]], scores: Callable[[Any], Scores], tolerance: float) -> Workload:
    imports = {name: partial(import_module, MODULES[name]) for name in calls}
    return Workload(calls, scores, tolerance, imports)  # type: ignore[arg-type]


# The models


def _known_model(x: Tensor, y: Tensor) -> Any:
    model = import_module(MODULES[LAZYEIN]).matern(x, y, LAZYEIN, nu=0.5)
    model.covar_module.base_kernel.lengthscale, model.covar_module.outputscale = LENGTH, SCALE
    model.mean_module.constant, model.likelihood.noise = MEAN, NOISE
    return model


def _gpboost_model(x: Tensor) -> Any:
    return import_module("gpboost").GPModel(
        gp_coords=x.numpy(), cov_function="exponential", gp_approx="vecchia", num_neighbors=NEIGHBOURS
    )


@contextmanager
def _log() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("lazyein"), BufferingHandler(10**6)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


# A likelihood


def lazyein_step(x: Tensor, y: Tensor) -> Scores:
    """The likelihood of a point and its gradient. The log has the standard error of an estimated determinant."""
    with _log() as records:
        value, _ = _known_model(x, y).step()
    errors = [float(record.args[2]) for record in records if record.msg.startswith("estimated a logdet")]
    return {"likelihood": value.item(), "error": sum(errors) / (2 * len(x))}


def gpboost_likelihood(x: Tensor, y: Tensor) -> Scores:
    loss = _gpboost_model(x).neg_log_likelihood(np.array([NOISE, SCALE, LENGTH]), (y - MEAN).numpy())
    return {"likelihood": -loss / len(x), "error": 0.0}


def _celerite_likelihood(x: Tensor, y: Tensor) -> Scores:
    celerite2, order = import_module("celerite2"), np.argsort(x[:, 0].numpy())
    process = celerite2.GaussianProcess(celerite2.terms.RealTerm(a=SCALE, c=1 / LENGTH), mean=MEAN)
    process.compute(x[:, 0].numpy()[order], diag=NOISE)
    return {"likelihood": process.log_likelihood(y.numpy()[order]) / len(x), "error": 0.0}


def _simulated_step(settings: Settings) -> Workload:
    x, y, _, _ = _field("simulated", settings)
    calls = {LAZYEIN: partial(lazyein_step, x, y), GPBOOST: partial(gpboost_likelihood, x, y)}
    return replace(_workload(calls, dict, 2e-4), preparations=calls)


def _million_step(axes: int, settings: Settings) -> Workload:
    x, y = drawn(settings.scaled(MILLION), axes)
    peers = {CELERITE: partial(_celerite_likelihood, x, y)} if axes == 1 else {}
    return _workload({LAZYEIN: partial(lazyein_step, x, y), **peers}, dict, 2e-4)


# Predictions


def _moments(model: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    with import_module("gpytorch").settings.fast_pred_var(), torch.no_grad():
        prediction = model.likelihood(model.predict(x))
        return prediction.mean, prediction.variance


def _scores(y: Tensor, moments: tuple[Any, Any]) -> Scores:
    """The error is the RMSE over that of the best constant."""
    mean, variance = map(torch.as_tensor, moments)
    z, normal, rmse = (y - mean) / variance.sqrt(), torch.distributions.Normal(0, 1), (y - mean).square().mean().sqrt()
    crps = variance.sqrt() * (z * (2 * normal.cdf(z) - 1) + 2 * normal.log_prob(z).exp() - 1 / math.sqrt(math.pi))
    found = {"RMSE": rmse, "CRPS": crps.mean(), "coverage": (z.abs() < 1.96).double().mean(), "error": rmse / y.std()}
    return {name: value.item() for name, value in found.items()}


def _simulated_predictions(settings: Settings) -> Workload:
    x, y, test_x, test_y = _field("simulated", settings)

    def by_gpboost() -> tuple[Any, Any]:
        parameters = np.array([NOISE, SCALE, LENGTH])
        found = _gpboost_model(x).predict(
            y=(y - MEAN).numpy(), gp_coords_pred=test_x.numpy(), cov_pars=parameters, predict_var=True
        )
        return found["mu"] + MEAN, found["var"]

    calls = {LAZYEIN: lambda: _moments(_known_model(x, y), test_x), GPBOOST: by_gpboost}
    return _workload(calls, partial(_scores, test_y), 1.0)


def _satellite(settings: Settings) -> Workload:
    """Both fit a constant mean, a Matérn 1/2 kernel and noise, by L-BFGS on all the training points."""
    x, y, test_x, test_y = _field("satellite", settings)

    def by_lazyein() -> tuple[Tensor, Tensor]:
        model = import_module(MODULES[LAZYEIN]).matern(x, (y - y.mean()) / y.std(), LAZYEIN, nu=0.5)
        model.likelihood.noise = 0.01
        optimiser = torch.optim.LBFGS(
            model.parameters(), max_eval=EVALUATIONS, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        )
        optimiser.step(lambda: -model.step()[0])
        mean, variance = _moments(model, test_x)
        return y.mean() + y.std() * mean, y.var() * variance

    def by_gpboost() -> tuple[Any, Any]:
        model = _gpboost_model(x)
        model.fit(y=y.numpy(), X=np.ones(len(y)))
        found = model.predict(gp_coords_pred=test_x.numpy(), X_pred=np.ones(len(test_x)), predict_var=True)
        return found["mu"], found["var"]

    return _workload({LAZYEIN: by_lazyein, GPBOOST: by_gpboost}, partial(_scores, test_y), 1.0)


# Interpolation


def _interpolation(settings: Settings) -> Workload:
    x = data.uniform((settings.scaled(RBF_ROWS), 3))[0].double()
    y = torch.sin(4 * x).prod(1) + torch.exp(-20 * (x - 0.4).square().sum(1))

    def by_lazyein() -> tuple[Tensor, Tensor]:
        K = le.ein(lambda i, j: torch.exp(-RBF_RATE * (x[i] - x[j]).norm()))
        return x, le.linalg.solve(K + RBF_NUGGET * le.eye(len(x), dtype=x.dtype), y, tol=RBF_RESIDUAL)

    def by_ferreus() -> tuple[Any, Any]:
        config = import_module("ferreus_rbf.interpolant_config")
        accuracy = config.FittingAccuracy(RBF_RESIDUAL, config.FittingAccuracyType.Relative)
        kernel = config.InterpolantSettings(
            config.RBFKernelType.Exponential, drift=config.Drift.None_, nugget=RBF_NUGGET, fitting_accuracy=accuracy
        )
        fitted = import_module("ferreus_rbf").RBFInterpolator(x.numpy(), y.numpy()[:, None], kernel)
        return fitted.source_points, fitted.coefficients.point_coefficients[:, 0]

    def scores(result: tuple[Any, Any]) -> Scores:
        """The relative residual on some rows, by plain torch."""
        (centres, weights), rows = map(torch.as_tensor, result), torch.arange(min(RBF_CHECKED_ROWS, len(x)))
        distances = partial(torch.cdist, x2=centres, compute_mode="donot_use_mm_for_euclid_dist")
        fitted = in_blocks(lambda part: torch.exp(-RBF_RATE * distances(part)) @ weights, x[rows], len(x))
        fitted += RBF_NUGGET * weights[rows]
        return {"error": ((fitted - y[rows]).norm() / y[rows].norm()).item()}

    return _workload({LAZYEIN: by_lazyein, FERREUS: by_ferreus}, scores, 2 * RBF_RESIDUAL)


# The cases


@cache
def _one_run(contender: str, build: Callable[..., Workload], *arguments: Any) -> FreshCall:
    return call_in_fresh_process(partial(build, *arguments), contender)


def _of_one_run(value: Callable[[Any], float], show: Callable[[float], str]) -> Meter:
    """The cases that have one builder share one run of each contender."""

    def read(build: Any, contender: str) -> Reading:
        call: Any = _one_run(contender, build.func, *build.args)
        return Reading(value(call), call.error["error"])

    return Meter(read, show)


def _score(name: str, show: Callable[[float], str] = "{:.4f}".format) -> Meter:
    return _of_one_run(lambda call: call.error[name], show)


_TIME = _of_one_run(lambda call: call.seconds, ONE_RUN_TIME.show)
_MEMORY = _of_one_run(lambda call: call.added_bytes, PEAK_MEMORY.show)
_LIKELIHOOD, _COVERAGE = _score("likelihood", "{:.5f}".format), _score("coverage", "{:.1%}".format)


def _million_cases(axes: int) -> list[Case]:
    title, build = f"{MILLION:,} points in {axes}-D", partial(_million_step, axes)
    return [
        Case(f"{title}, time of a step", build, _TIME, limit=300),
        Case(f"{title}, memory", build, _MEMORY, limit=8e9),
        Case(f"{title}, likelihood", build, _LIKELIHOOD),
    ]


SUITE = Suite(
    "Spatial data",
    "Each contender is timed once, in float64 and in a fresh process. The step on `simulated` is the second of that "
    "process, and lazyein's other times include compiling. GPBoost uses "
    f"Vecchia's approximation with {NEIGHBOURS} neighbours, and its times include its set-up. A step of lazyein gives "
    "the likelihood of a point and its gradient, and its error is the standard error; peers give only the likelihood. "
    "The error of a prediction is its RMSE over the deviation of the test values, and coverage is that of 95% "
    f"intervals. Interpolation is by exp(−{RBF_RATE:g} r) with a nugget of {RBF_NUGGET:g} in the unit cube, to a "
    f"residual of {RBF_RESIDUAL:g}, and its error is the residual on {RBF_CHECKED_ROWS:,} rows.",
    (
        Case("simulated step, time", _simulated_step, _TIME, (Speedup(1 / 2.5, (GPBOOST,)),)),
        Case("simulated step, likelihood", _simulated_step, _LIKELIHOOD),
        Case("simulated predictions, time", _simulated_predictions, _TIME, (Speedup(1 / 4, (GPBOOST,)),)),
        Case("simulated predictions, RMSE", _simulated_predictions, _score("RMSE"), (Speedup(1, (GPBOOST,)),)),
        Case("simulated predictions, coverage", _simulated_predictions, _COVERAGE),
        Case("satellite, time to fit and predict", _satellite, _TIME, limit=1200),
        Case("satellite, RMSE", _satellite, _score("RMSE")),
        Case("satellite, CRPS", _satellite, _score("CRPS")),
        Case("satellite, coverage", _satellite, _COVERAGE),
        *_million_cases(2),
        *_million_cases(1),
        Case(f"interpolation of {RBF_ROWS:,} points in 3-D", _interpolation, _TIME, (Speedup(1, (FERREUS,)),)),
    ),
)
