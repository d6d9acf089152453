"""Exact Gaussian processes in GPyTorch, with and without `fuse`."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error, worst
from ..isolation import FreshCall, call_in_fresh_process
from ..meters import ONE_RUN_TIME, PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Speedup, Suite, Workload

DENSE, KEOPS, BUDGETED = "GPyTorch", "GPyTorch with KeOps", "lazyein, 200 MB"
STEP_ROWS, SMALL_ROWS, LARGE_ROWS = 10_000, 200, 200_000
TEST_ROWS, NLL_ROWS, LARGE_TEST_ROWS = 100, 1_000, 1_000
WARM_UP_ROWS = 1_000  # Above the 800 from which GPyTorch uses KeOps, whose kernels do not depend on the size.
# At its defaults GPyTorch's likelihood is off by about 0.03 a point. Its time should count all the same.
LOOSE = 0.2
# Steps of Adam for each number of rows. As in the published protocol, most are on a subset and 3 are on all rows.
PRETRAINING, FULL_STEPS, RATE = {1_500: 40, 10_000: 8}, 3, 0.1

Builder = Callable[[], Workload]


def _models() -> Any:
    return import_module("benchmarks.gp_models")


def _standardised(train: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    mean, deviation = train.mean(0), train.std(0).clamp(min=1e-12)
    return ((train - mean) / deviation).float(), ((other - mean) / deviation).float()


def _figure(name: str, show: Callable[[float], str] = "{:.2g}".format) -> Meter:
    """The reading is one of the errors that the workload names, and so is its own error."""

    def read(build: Builder, contender: str) -> Reading:
        value = build().contenders[contender]()[name]
        return Reading(value, value)

    return Meter(read, show)


# One step on protein


@cache
def _protein(settings: Settings, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    x, y = data.regression(settings.data, data.PROTEIN_FILE)
    train, test = _standardised(x[:rows], x[-TEST_ROWS:])
    return train, _standardised(y[:rows], y[:0])[0], test


@cache
def _exact(settings: Settings, rows: int) -> Any:
    x, y, test = (tensor.double() for tensor in _protein(settings, rows))
    return _models().matern_by_cholesky(_models().fitted_to_protein(x, y, DENSE), test)


def _step(contenders: tuple[str, ...], rows: int | None, settings: Settings) -> Workload:
    count = rows or settings.scaled(STEP_ROWS)
    x, y, _ = _protein(settings, count)
    model = cache(lambda name, size: _models().fitted_to_protein(x[:size], y[:size], name))
    steps = {name: lambda name=name: model(name, count).step()[0] for name in contenders}
    warm_ups = {
        name: lambda name=name: model(name, count if name == LAZYEIN else WARM_UP_ROWS).step() for name in steps
    }
    tolerance = 1e-4 if rows else LOOSE
    return Workload(steps, lambda value: abs(value - _exact(settings, count).likelihood).item(), tolerance, warm_ups)


@cache
def _protein_errors(settings: Settings, contender: str) -> dict[str, float]:
    rows = settings.scaled(STEP_ROWS)
    (x, y, test), exact = _protein(settings, rows), _exact(settings, rows)
    with le.options(max_memory="200MB" if contender == BUDGETED else None):
        found = _models().results(_models().fitted_to_protein(x, y, contender), test)
    return {
        "likelihood": abs(found.likelihood - exact.likelihood).item(),
        "gradient": relative_error(found.gradient, exact.gradient),
        "means": relative_error(found.means, exact.means),
        "variances": (found.variances / exact.variances - 1).abs().max().item(),
    }


def _accuracy(errors: Callable[..., Any], contenders: tuple[str, ...], bound: float, settings: Settings) -> Workload:
    return Workload({name: partial(errors, settings, name) for name in contenders}, float, bound)


def _accuracy_case(
    title: str, errors: Callable[..., Any], contenders: tuple[str, ...], name: str, bound: float
) -> Case:
    return Case(f"{title}, error of {name}", partial(_accuracy, errors, contenders, bound), _figure(name), limit=bound)


# Mauna Loa


@cache
def _co2_errors(settings: Settings, contender: str) -> dict[str, float]:
    models, (years, ppm) = _models(), data.co2(settings.data)
    every = max(1, data.CO2_ROWS // max(settings.scaled(data.CO2_ROWS), 1))
    years, ppm = years[::every], ppm[::every]
    narrow = models.mauna_loa(years.float(), ppm.float(), contender)
    wide = models.mauna_loa(years.float(), ppm.float(), DENSE).double()
    future = torch.linspace(2002, 2012, TEST_ROWS, dtype=torch.float64)
    found = models.results(models.mauna_loa(years, ppm, contender), future)
    with models.exactly():
        exact = models.results(models.mauna_loa(years, ppm, DENSE), future)
        with torch.no_grad():
            entries, expected = (model.covar_module(*model.train_inputs).to_dense() for model in (narrow, wide))
    return {
        "float64 results": worst(map(relative_error, found, exact)),
        "float32 entries": (entries / expected - 1).abs().max().item(),
    }


# Whole runs, each in a fresh process


class _Scores(NamedTuple):
    rmse: float
    nll: float = math.nan


def _published_protocol(name: str, settings: Settings) -> Workload:
    """A 64/16/20 split. Nothing is tuned, so the validation part is unused."""
    x, y = (tensor[: settings.scaled(data.SHAPES[name][0])] for tensor in data.regression(settings.data, name))
    train, test = slice(len(x) * 64 // 100), slice(len(x) * 80 // 100, None)
    (x, test_x), (y, test_y) = _standardised(x[train], x[test]), _standardised(y[train], y[test])

    def run() -> _Scores:
        model = _models().matern(x, y, LAZYEIN)
        model.covar_module.base_kernel.lengthscale, model.likelihood.noise = math.sqrt(x.shape[1]) / 2, 0.1
        for rows, steps in [*(stage for stage in PRETRAINING.items() if stage[0] < len(x)), (len(x), FULL_STEPS)]:
            model.set_train_data(x[:rows], y[:rows], strict=False)
            model.fit(steps, RATE)
        rmse = (model.predict(test_x).mean - test_y).square().mean().sqrt()
        with torch.no_grad():
            likelihoods = model.likelihood.log_marginal(test_y[:NLL_ROWS], model.predict(test_x[:NLL_ROWS]))
        return _Scores(rmse.item(), -likelihoods.mean().item())

    return Workload({LAZYEIN: run}, lambda scores: scores, 1.0, {LAZYEIN: _models})


def _large(settings: Settings) -> Workload:
    rows, generator = settings.scaled(LARGE_ROWS), torch.Generator().manual_seed(0)
    x = torch.rand(rows + LARGE_TEST_ROWS, 3, generator=generator)
    truth = torch.sin(4 * x).prod(1)
    y = truth[:rows] + 0.3 * torch.randn(rows, generator=generator)

    def run() -> _Scores:
        with le.options(max_memory="2GB"):
            model = _models().matern(x[:rows], y, LAZYEIN, nu=2.5)
            model.fit(1, RATE)
            return _Scores((model.predict(x[rows:]).mean - truth[rows:]).square().mean().sqrt().item())

    return Workload({LAZYEIN: run}, lambda scores: scores, 0.3, {LAZYEIN: _models})


@cache
def _one_run(build: Callable[..., Workload], *arguments: Any) -> FreshCall:
    return call_in_fresh_process(partial(build, *arguments), LAZYEIN)


def of_one_run(value: Callable[[Any], float], show: Callable[[float], str]) -> Meter:
    """The cases that have one builder share one run, in a fresh process."""

    def read(build: Any, contender: str) -> Reading:
        call: Any = _one_run(build.func, *build.args)
        return Reading(value(call), getattr(call.error, "rmse", call.error))

    return Meter(read, show)


_TIME = of_one_run(lambda call: call.seconds, ONE_RUN_TIME.show)
_MEMORY = of_one_run(lambda call: call.added_bytes, PEAK_MEMORY.show)


def _training_cases(title: str, name: str, limit: float) -> list[Case]:
    build = partial(_published_protocol, name)
    return [
        Case(f"{title} trained, test RMSE", build, of_one_run(lambda c: c.error.rmse, "{:.3f}".format), limit=limit),
        Case(f"{title} trained, test NLL", build, of_one_run(lambda c: c.error.nll, "{:.3f}".format)),
        Case(f"{title} trained, time", build, _TIME),
        Case(f"{title} trained, memory", build, _MEMORY),
    ]


_PROTEIN_BOUNDS = {"likelihood": 0.004, "gradient": 0.05, "means": 0.005, "variances": 0.02}

SUITE = Suite(
    "Gaussian processes",
    "GPyTorch runs at its defaults, without BoTorch. Steps are Matérn 3/2 on protein with lengthscale 0.45, output "
    "scale 0.7 and noise 0.12, and their error is that of the likelihood of a point. Errors are against a float64 "
    f"Cholesky, with {TEST_ROWS} test points; that of variances and of entries is the largest. Training takes "
    f"{', '.join(f'{steps} steps of Adam on {rows:,} rows' for rows, steps in PRETRAINING.items())} if there are "
    f"more, and {FULL_STEPS} on all; its time includes predicting. "
    f"The NLL is on {NLL_ROWS:,} test points. Whole runs show their test RMSE as the error.",
    (
        Case(
            f"step on {STEP_ROWS:,} rows",
            partial(_step, (LAZYEIN, DENSE, KEOPS), None),
            ONE_RUN_TIME,
            (Speedup(6, (KEOPS,)), Speedup(1.3, (DENSE,))),
        ),
        *(
            _accuracy_case(f"{STEP_ROWS:,} rows", _protein_errors, (LAZYEIN, BUDGETED, DENSE), name, bound)
            for name, bound in _PROTEIN_BOUNDS.items()
        ),
        Case(
            f"step on {SMALL_ROWS} rows",
            partial(_step, (LAZYEIN, DENSE), SMALL_ROWS),
            WARM_TIME,
            (Speedup(1 / 1.5, (DENSE,)),),
        ),
        _accuracy_case("Mauna Loa", _co2_errors, (LAZYEIN, DENSE), "float64 results", 1e-4),
        _accuracy_case("Mauna Loa", _co2_errors, (LAZYEIN, DENSE), "float32 entries", 1e-5),
        *_training_cases("protein", data.PROTEIN_FILE, 0.55),
        *_training_cases("pol", data.POL_FILE, 0.165),
        Case(f"{LARGE_ROWS:,} points, a step and {LARGE_TEST_ROWS:,} means, time", _large, _TIME),
        Case(f"{LARGE_ROWS:,} points, memory", _large, _MEMORY, limit=2e9),
    ),
)
