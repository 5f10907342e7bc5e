"""A model's inference, forward and backward graphs, as text files that run without the model."""

from torchfast.graph.export import ExportedGraph, ExportedGraphs, export_graphs
from torchfast.graph.program import Graph, Value
from torchfast.graph.text import load

__all__ = ["ExportedGraph", "ExportedGraphs", "Graph", "Value", "export_graphs", "load"]
