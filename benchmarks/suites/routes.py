"""That the automatic route is the right one, and that `fuse` is never the slower choice."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error
from ..meters import FIRST_CALL_TIME, ONE_RUN_TIME, PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, InfeasibleError, Settings, Speedup, Suite, Workload
from .gp import of_one_run

DIRECT, ITERATIVE, BUDGETED, PLAIN = "lazyein, direct", "lazyein, iterative", "lazyein, 1 GB", "plain"
# A factorisation of 30,000 rows would take minutes, and does not fit this budget.
OPTIONS = {
    LAZYEIN: {"max_memory": "4GB"},
    DIRECT: {"max_memory": "4GB", "solver": "direct"},
    ITERATIVE: {"max_memory": "4GB", "solver": "iterative"},
    BUDGETED: {"max_memory": "1GB"},
}
ROUTE_ROWS, POL_ROWS, WARM_ROWS = (200, 1_000, 3_000, 10_000, 30_000), 11_000, 3_000
ESTIMATE_ERROR = 0.5  # In the likelihood of a point, times the root of the rows: about four standard errors.
# Rows for each model. At the tutorials' own hundred, most work takes under 10 ms. Above 800, plain is approximate.
TUTORIAL_ROWS = dict.fromkeys(("simple", "spectral mixture", "distributional", "classification"), (700, 2_000))
TUTORIAL_ROWS |= dict.fromkeys(("spectral delta", "random features", "linear"), (700, 3_000))
TUTORIAL_ROWS |= dict.fromkeys(("Kronecker", "independent tasks", "Hadamard"), (400, 1_500))
TUTORIAL_ROWS |= {"Kronecker with correlated noise": (400,), "Kronecker of 20 tasks": (200,)}
LOOP_ROWS, LOOP_ROUNDS, CANDIDATES, OBSERVED = (50, 500), 2, 20_000, 200

NEVER_SLOWER = Speedup(1 / 1.2, (PLAIN,), floor=0.01)
BEST_NAMED = Speedup(1 / 1.3, (DIRECT, ITERATIVE, BUDGETED))
# An exact determinant may cost twice an estimate plus a second. This leaves the second to steps that take no more.
EXACT_MARGIN = (Speedup(1 / 1.3, (DIRECT,)), Speedup(1 / 2, (ITERATIVE, BUDGETED), floor=1.0))


def _fuse(contender: str) -> Callable[[Any], Any]:
    return import_module("lazyein.gp").fuse if contender == LAZYEIN else lambda kernel: kernel


# The automatic route


def _under(contender: str, call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with le.options(**OPTIONS[contender]):
            return call(*arguments)
    except le.MemoryBudgetError:
        if contender != DIRECT:
            raise
        raise InfeasibleError("a factorisation does not fit") from None


@cache
def _table(settings: Settings, name: str) -> tuple[Tensor, Tensor]:
    x, y = data.regression(settings.data, name)
    return ((x - x.mean(0)) / x.std(0).clamp(min=1e-12)).float(), ((y - y.mean()) / y.std()).float()


@cache
def _model(settings: Settings, name: str, rows: int) -> Any:
    x, y = _table(settings, name)
    model = import_module("benchmarks.gp_models").matern(x[:rows], y[:rows], LAZYEIN)
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise = x.shape[1] ** 0.5 / 2, 0.1
    return model


def _routes(call: Callable[[int], Any], rows: int, names: tuple[str, ...], error: Any, tolerance: float) -> Workload:
    contenders = {name: partial(_under, name, call, rows) for name in names}
    warm_ups = {name: partial(_under, name, call, min(rows, WARM_ROWS)) for name in names}
    warm_ups[LAZYEIN] = contenders[LAZYEIN]  # It comes first, and larger systems take kernels of their own.
    return Workload(contenders, error, tolerance, warm_ups)


def _solve(full: int, settings: Settings) -> Workload:
    @torch.no_grad()
    def system(rows: int) -> tuple[le.LazyTensor, Tensor]:
        model = _model(settings, data.PROTEIN_FILE, rows)
        return le.lazify(model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix), model.train_targets

    rows, built = max(settings.scaled(full), 2), cache(system)
    A, b = built(rows)

    def residual(x: Tensor) -> float:
        return relative_error(A.double() @ x.double(), b.double())

    return _routes(lambda rows: le.linalg.solve(*built(rows)), rows, (LAZYEIN, DIRECT, ITERATIVE), residual, 2e-4)


@cache
def _likelihood(settings: Settings, name: str, rows: int) -> Tensor:
    """Exact if a factorisation fits, and else an estimate that has another preconditioner."""
    model = _model(settings, name, rows)

    @torch.no_grad()
    def measure() -> Tensor:
        return model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets) / rows

    try:
        return _under(DIRECT, measure)
    except InfeasibleError:
        return _under(BUDGETED, measure)


def _step(name: str, full: int, names: tuple[str, ...], settings: Settings) -> Workload:
    rows = max(settings.scaled(full), 2)

    def error(value: Tensor) -> float:
        return abs(value - _likelihood(settings, name, rows)).item()

    return _routes(lambda rows: _model(settings, name, rows).step()[0], rows, names, error, ESTIMATE_ERROR / rows**0.5)


def _route_cases(rows: int) -> list[Case]:
    meter, names = WARM_TIME if rows <= WARM_ROWS else ONE_RUN_TIME, (LAZYEIN, DIRECT, ITERATIVE)
    return [
        Case(f"solve on {rows:,} rows", partial(_solve, rows), meter, (BEST_NAMED,)),
        Case(f"step on {rows:,} rows", partial(_step, data.PROTEIN_FILE, rows, names), meter, EXACT_MARGIN),
    ]


# The tutorials' models


def _tutorial(name: str, work: str, full: int, settings: Settings) -> Workload:
    """The plain model is timed however wrong it is, so only lazyein's result is compared with the exact one."""
    tutorials, rows = import_module("benchmarks.tutorials"), max(settings.scaled(full), 8)
    measure = tutorials.step if work == "step" else partial(tutorials.predict, rows=rows // 2)
    models = {contender: tutorials.build(name, rows, _fuse(contender)) for contender in (LAZYEIN, PLAIN)}
    contenders = {LAZYEIN: lambda: measure(models[LAZYEIN]), PLAIN: lambda: [measure(models[PLAIN])]}

    def error(result: Any) -> float:
        if isinstance(result, list):
            return 0.0
        model = tutorials.build(name, rows, _fuse(PLAIN)).double()
        return relative_error(result, tutorials.exactly(model, None if work == "step" else rows // 2))

    return Workload(contenders, error, 1e-3)


def _tutorial_cases() -> list[Case]:
    return [
        Case(f"{name}, {work} on {rows:,}", partial(_tutorial, name, work, rows), WARM_TIME, (NEVER_SLOWER,))
        for name, sizes in TUTORIAL_ROWS.items()
        for rows in sizes
        for work in ("step", "prediction")
    ]


# BoTorch, which only fresh processes import


def _optimisation() -> Any:
    return import_module("benchmarks.optimisation")


def _loop(full: int, settings: Settings) -> Workload:
    rows = max(settings.scaled(full), 8)

    def run(contender: str, rounds: int) -> Tensor:
        return _optimisation().loop(rows, rounds, _fuse(contender))

    def error(means: Tensor) -> float:
        """Of the fit to the data, which have no noise. Below 1, it beats their mean."""
        truth = _optimisation().objective(_optimisation().points(rows, 0))
        return ((means.squeeze(-1) - truth).std() / truth.std()).item()

    names = (LAZYEIN, PLAIN)
    contenders, warm_ups = ({name: partial(run, name, rounds) for name in names} for rounds in (LOOP_ROUNDS, 1))
    return Workload(contenders, error, 0.9, warm_ups)


def _thompson(settings: Settings) -> Workload:
    model = cache(lambda: _optimisation().fitted(_optimisation().points(OBSERVED, 0), _fuse(LAZYEIN)))
    count = max(settings.scaled(CANDIDATES), 8)

    def run() -> Tensor:
        with le.options(max_memory="1GB"), torch.random.fork_rng():
            torch.manual_seed(0)
            return _optimisation().thompson(model(), _optimisation().points(count, 1))

    def share_that_is_better(choice: Tensor) -> float:
        objective = _optimisation().objective
        return (objective(_optimisation().points(count, 1)) > objective(choice)).double().mean().item()

    return Workload({LAZYEIN: run}, share_that_is_better, 0.2, {LAZYEIN: model})


_THOMPSON_TIME = of_one_run(lambda call: call.seconds, ONE_RUN_TIME.show)
_THOMPSON_MEMORY = of_one_run(lambda call: call.added_bytes, PEAK_MEMORY.show)

SUITE = Suite(
    "Routes",
    "Solves and training steps are Matérn 3/2 on protein with noise 0.1, in float32 under 4 GB, against each named "
    "solver. Their errors are the residual, and that of the likelihood of a point. The tutorials' models run against "
    "plain GPyTorch at its defaults, whose error is not measured. They predict means and variances at half as many "
    f"points, from a fresh model, under `fast_pred_var()`. The BoTorch loop is {LOOP_ROUNDS} rounds of fitting and "
    f"qLogEI on Hartmann 6. Thompson sampling is BoTorch's, on {OBSERVED} observations with `Standardize`, and its "
    "error is the share of candidates that are better than the chosen one.",
    (
        *(case for rows in ROUTE_ROWS for case in _route_cases(rows)),
        Case(
            f"step on {POL_ROWS:,} rows of pol",
            partial(_step, data.POL_FILE, POL_ROWS, (LAZYEIN, BUDGETED)),
            ONE_RUN_TIME,
            (BEST_NAMED,),
        ),
        *_tutorial_cases(),
        *(Case(f"BoTorch loop on {n} points", partial(_loop, n), FIRST_CALL_TIME, (NEVER_SLOWER,)) for n in LOOP_ROWS),
        Case(f"Thompson sampling at {CANDIDATES:,} candidates, time", _thompson, _THOMPSON_TIME),
        Case(f"Thompson sampling at {CANDIDATES:,} candidates, memory", _thompson, _THOMPSON_MEMORY, limit=1e9),
    ),
)
