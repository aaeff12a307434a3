"""Model repositories for Triton Inference Server."""

from mhc_export.serving.repository import PackageReport, package

__all__ = ["PackageReport", "package"]
