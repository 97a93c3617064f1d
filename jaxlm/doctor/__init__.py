"""Is jaxlm right on this hardware, and how fast is it? Nothing is downloaded."""

from jaxlm.doctor.report import Check, Report, examine, read_report, require_free, write_report

__all__ = ["Check", "Report", "examine", "read_report", "require_free", "write_report"]
