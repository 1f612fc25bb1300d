"""Post-training quantization of convolutions and linear layers to int8."""

from fxx.quantization._quantizer import Quantizer
from fxx.quantization._report import LayerReport, Report

__all__ = ["LayerReport", "Quantizer", "Report"]
