"""Explainable visual inspection: load a bundle, inspect a photo, answer its concepts."""

from flawlens.errors import BundleError, DataError, FlawlensError, ImageError, UnknownConceptError
from flawlens.inspector import Inspection, Inspector
from flawlens.result import ConceptResult, ProductResult, Region, Result, Verdict

__all__ = [
    "BundleError",
    "ConceptResult",
    "DataError",
    "FlawlensError",
    "ImageError",
    "Inspection",
    "Inspector",
    "ProductResult",
    "Region",
    "Result",
    "UnknownConceptError",
    "Verdict",
]
