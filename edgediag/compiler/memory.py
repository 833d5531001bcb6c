"""Scratch memory planning. Two buffers may share memory if their lifetimes do not overlap."""

from collections.abc import Iterable, Mapping, Sequence

from edgediag.compiler.steps import Step


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def compute_lifetimes(stages: Sequence[Iterable[Step]]) -> dict[int, range]:
    """Return, per buffer, the stages from its first use to its last. The steps of one stage may run concurrently."""
    lifetimes: dict[int, range] = {}
    for stage_index, stage in enumerate(stages):
        for buffer in (view.buffer for step in stage for view in (*step.reads, *step.writes)):
            first_use = lifetimes[buffer].start if buffer in lifetimes else stage_index
            lifetimes[buffer] = range(first_use, stage_index + 1)
    return lifetimes


def assign_offsets(
    sizes: Mapping[int, int], lifetimes: Mapping[int, range], alignment: int
) -> tuple[dict[int, int], int]:
    """Return each buffer's offset, and the total size. The allocation is first fit, in order of decreasing size."""
    offsets: dict[int, int] = {}
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        lifetime, offset = lifetimes[buffer], 0
        interfering_buffers = (
            other
            for other in offsets
            if lifetimes[other].start < lifetime.stop and lifetime.start < lifetimes[other].stop
        )
        for other in sorted(interfering_buffers, key=offsets.__getitem__):
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, round_up(offsets[other] + sizes[other], alignment))
        offsets[buffer] = offset
    return offsets, round_up(max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0), alignment)
