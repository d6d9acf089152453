"""Jobs that people do, each in plain torch and in several natural spellings for lazyein."""

from importlib import import_module

from .job import JOBS, PLAIN, Job, workload

for _name in ("transport", "mixtures", "contrastive", "clouds", "fourier", "stein", "attention", "statistics"):
    import_module(f"{__name__}.{_name}")

__all__ = ["JOBS", "PLAIN", "Job", "workload"]
