"""Estimates the memory that training needs. It extrapolates from a few windows, so measuring exceeds no budget."""

import ctypes
import math
import platform
import weakref
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgediag.graph.ir import iter_leaves
from edgediag.graph.run import infer_shapes
from edgediag.importers.network import Network
from edgediag.profiling.memory import read_peak_memory_mib
from edgediag.spec.errors import InputError, format_setting
from edgediag.training.blockwise.rounds import Schedule, build_task, run_task
from edgediag.training.blockwise.stages import Block, BlockSplitter, build_stage
from edgediag.training.losses import Minibatch

MB = 10**6
_TRIAL_BATCH_SIZES = (3, 5, 7, 11, 13)
# Memory outside the tracked tensors: the kernels' scratch space, the allocator's overhead and the next batch's crops.
_SCRATCH_FRACTION, _SCRATCH_MB = 0.05, 3.0
_DEFERRED_MB = 20.0  # library code that only a full batch loads, and scoring and saving at the end
JITTER_MB = 6.0  # the variation in memory use between two runs of one command
# That variation grows with the libraries, since the page cache decides how many of their pages a process maps.
_JITTER_FRACTION = 0.02
_M_MMAP_THRESHOLD = -3


def release_freed_memory() -> None:
    """Make glibc release freed memory. By default it keeps blocks of up to 32 MB for reuse, which raises the peak."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 256 * 1024)
        library.malloc_trim(0)


class _AllocationTracker(TorchDispatchMode):
    """Tracks the peak total size of the storages that are allocated in its context. `scale` maps each size."""

    def __init__(self, scale: Callable[[int], float]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scale = scale
        self._sizes: dict[int, float] = {}
        self._total = 0.0
        self.peak: float = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_storages = {
            id(leaf.untyped_storage()) for leaf in iter_leaves([args, kwargs]) if isinstance(leaf, Tensor)
        }
        for storage in (leaf.untyped_storage() for leaf in iter_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in input_storages and id(storage) not in self._sizes:
                self._sizes[id(storage)] = size = self._scale(storage.nbytes())
                self._total += size
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self._total)
        return result

    def _release(self, key: int) -> None:
        self._total -= self._sizes.pop(key)


class Footprint:
    """The memory needed to train blocks of `network` at `batch_size`, in MB above that of the idle process."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self.network = network
        self.batch_size = batch_size
        self.splitter = BlockSplitter(network.graph)
        self._sizes_per_window = {math.prod(shape[1:]) for shape in infer_shapes(network.graph).values()}
        self.measure_block = cache(self._measure)
        self.full_block = Block(0, 0, len(network.graph.nodes))

    def _measure(self, block: Block) -> float:
        block_stage = build_stage(self.network.graph, block, self.splitter.build_output_module(block))
        stored_sizes = [
            leaf.numel()
            for node in block_stage.graph.nodes
            for leaf in iter_leaves(node.args)
            if isinstance(leaf, Tensor)
        ]
        # A tensor grows with the batch if its size is a multiple of a trial batch that divides no other size.
        trial_batch_size = next(
            (
                size
                for size in _TRIAL_BATCH_SIZES
                if all(numel % size for numel in (*stored_sizes, *self._sizes_per_window))
            ),
            _TRIAL_BATCH_SIZES[-1],
        )
        # Two steps, since only the second also holds Adam's state.
        schedule = Schedule(sweeps=1, local_steps=2, batch_size=trial_batch_size)
        task = build_task(block_stage, self.network.spec, schedule, 1e-3, None if block == self.full_block else 0.5)
        spec = self.network.spec
        raw = torch.randn(trial_batch_size, sum(spec.channels.values()), spec.window, generator=torch.Generator())
        labels = torch.arange(trial_batch_size) % len(spec.classes)
        # The first window has its sensors masked, since masking allocates a copy.
        present = torch.arange(trial_batch_size)[:, None].expand(-1, len(spec.sensors)) > 0
        with _AllocationTracker(
            lambda size: size if size % trial_batch_size else size * self.batch_size / trial_batch_size
        ) as tracker:
            run_task(task, (Minibatch(self.network.preprocessor(raw.clone(), present), labels) for _ in count()), None)
        noise = raw[0].nbytes * self.batch_size
        copies = 3 * 4 * sum(stored_sizes)  # the average, the update and the weights that they replace
        return float((1 + _SCRATCH_FRACTION) * tracker.peak + noise + copies) / MB + _SCRATCH_MB

    def measure_minimum(self) -> float:
        """Return the smallest footprint that any plan achieves, in MB."""
        return min(
            self.measure_block(self.full_block), max(map(self.measure_block, self.splitter.iter_smallest_blocks()))
        )

    def plan_blocks(self, available_mb: float) -> list[Block] | None:
        """Return the fewest blocks that each fit in `available_mb`, or None if there are no such blocks."""
        return self.splitter.plan(lambda block: self.measure_block(block) <= available_mb)


def measure_idle_mb() -> float:
    """Return the MB that this process will use during training, excluding a stage's tensors."""
    release_freed_memory()
    return float(psutil.Process().memory_info().rss) / MB + _DEFERRED_MB


def get_peak_mb() -> float:
    """Return this process's peak resident memory so far, in MB."""
    return read_peak_memory_mib() * 2**20 / MB


class BudgetError(InputError):
    """A memory budget cannot be met. The message holds no private data, so a site can send it to the server."""


def _compute_suggested_budget(required_mb: float) -> int:
    """Return a budget, in MB, that the next run of a command also meets if this run needs `required_mb`."""
    return math.ceil(required_mb + max(JITTER_MB, _JITTER_FRACTION * required_mb))


def plan_within_budget(budget_mb: float, footprint: Footprint) -> list[Block]:
    """Return blocks that keep this process's peak memory within `budget_mb`, or raise BudgetError."""
    release_freed_memory()
    min_footprint = footprint.measure_minimum()  # also loads the kernels
    idle = measure_idle_mb()
    blocks = footprint.plan_blocks(budget_mb - idle)
    if blocks is None or get_peak_mb() > budget_mb:
        min_budget = _compute_suggested_budget(max(idle + min_footprint, get_peak_mb()))
        raise BudgetError(
            f"{format_setting('memory_budget')} {budget_mb:g} cannot be met. The smallest that can is {min_budget} MB: "
            f"Python, PyTorch, the model and the recordings take {idle:.0f} MB, "
            f"and the largest block {min_footprint:.0f} MB. "
            f"Give {format_setting('memory_budget', min_budget)}, "
            f"a lower {format_setting('batch_size')} or a narrower network."
        )
    return blocks
