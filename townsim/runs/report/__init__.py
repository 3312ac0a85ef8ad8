"""The report: a run, a pipeline or an experiment as one HTML page that works offline."""

from townsim.runs.report.build import write_report

__all__ = ["write_report"]
