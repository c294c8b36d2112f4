"""Benchmarks common training optimizations on a loop or a step, and reports the best combination as code."""

from wincore_nb.tune.block_compilation import compile_blocks
from wincore_nb.tune.changes import channels_last, checkpoint_blocks, fuse, prefer_attention
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.graphs import GraphFallbackWarning, graphed
from wincore_nb.tune.loss_prefetch import prefetch_loss
from wincore_nb.tune.loss_scaling import scale_losses, with_loss_scaling
from wincore_nb.tune.memory.attention import use_efficient_attention
from wincore_nb.tune.memory.checkpointing import checkpoint_layers
from wincore_nb.tune.memory.chunked_loss import chunk_cross_entropy
from wincore_nb.tune.memory.micro_batches import split_batches
from wincore_nb.tune.memory.report import MemoryFitReport
from wincore_nb.tune.optimizer_graph import graph_optimizer
from wincore_nb.tune.report import TuneReport, TuneTrial
from wincore_nb.tune.resident_loader import ResidentLoader
from wincore_nb.tune.search_session import search, tune_training
from wincore_nb.tune.update_error import Drift

__all__ = [
    "Drift",
    "GraphFallbackWarning",
    "MemoryFitReport",
    "ResidentLoader",
    "TuneError",
    "TuneReport",
    "TuneTrial",
    "channels_last",
    "checkpoint_blocks",
    "checkpoint_layers",
    "chunk_cross_entropy",
    "compile_blocks",
    "fuse",
    "graph_optimizer",
    "graphed",
    "prefer_attention",
    "prefetch_loss",
    "scale_losses",
    "search",
    "split_batches",
    "tune_training",
    "use_efficient_attention",
    "with_loss_scaling",
]
