"""The machines that a label table names: which of them a split held out, and the folds of a cross-validation."""

from collections.abc import Iterable
from dataclasses import replace

from edgediag.datasets.listing import normalize_name
from edgediag.datasets.overlap import align_recordings
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError, format_setting
from edgediag.storage.details import MachineSplit


def list_machines(recordings: Iterable[Recording]) -> list[str]:
    """Return the machines of `recordings`. Shorter names sort first, so that pump 2 precedes pump 10."""
    names = {recording.machine for recording in recordings if recording.machine}
    return sorted(names, key=lambda name: (len(name), name))


def match_machine_spellings(dataset: Dataset, reference: Dataset) -> Dataset:
    """Return `dataset` with each machine that `reference` also has spelled as it is there."""
    spellings = {normalize_name(name): name for name in list_machines(reference.recordings)}
    recordings = (
        replace(recording, machine=spellings.get(normalize_name(recording.machine or ""), recording.machine))
        for recording in dataset.recordings
    )
    return replace(dataset, recordings=tuple(recordings))


def describe_machine_split(fit: Dataset, held_out: Dataset) -> MachineSplit | None:
    """Return the machines that only `held_out` has, and the classes that they cover. None if no machine is named."""
    if not list_machines(fit.recordings + held_out.recordings):
        return None
    fit_machines, held_out_machines = list_machines(fit.recordings), list_machines(held_out.recordings)
    # A recording that names no machine may be from any of them, so it proves nothing for its class.
    unseen_machines = [name for name in held_out_machines if name not in fit_machines] if fit_machines else []
    covered_classes = (
        {recording.label for recording in held_out.recordings}
        - {recording.label for recording in held_out.recordings if recording.machine not in unseen_machines}
        - {recording.label for recording in fit.recordings if not recording.machine}
    )
    return MachineSplit(
        held_out=unseen_machines,
        partly_held_out=[name for name in held_out_machines if name not in unseen_machines],
        classes_without_held_out_machine=[name for name in fit.classes if name not in covered_classes],
    )


def split_by_machine(dataset: Dataset, window: int) -> dict[str, tuple[Dataset, Dataset]]:
    """Return, per machine, (the other machines' recordings, its own). The former share no sample with the latter.

    Raise InputError unless every recording names its machine, and there are at least two machines.
    """
    recordings, machines = dataset.recordings, list_machines(dataset.recordings)
    requirement = f"{format_setting('cross_validate')} scores each machine with a model trained on the others"
    if not machines:
        raise InputError(
            f"{requirement}, but the data set names no machine. "
            "Give a table with the columns file, label and machine, and at least two machines."
        )
    if unnamed := [recording.source for recording in recordings if not recording.machine]:
        raise InputError(f"{requirement}, but the machine column is empty for {unnamed[0]}. Fill in every row.")
    if len(machines) < 2:
        raise InputError(
            f"{requirement}, but the machine column names only {machines[0]}. Add recordings of a second machine."
        )
    timelines = [timeline for timeline, _ in align_recordings(recordings, window)]
    folds = {}
    for machine in machines:
        own = {index for index, recording in enumerate(recordings) if recording.machine == machine}
        own_timelines = {timelines[index] for index in own}
        others = tuple(recordings[index] for index, timeline in enumerate(timelines) if timeline not in own_timelines)
        if not others:
            raise InputError(
                f"{requirement}, but all their recordings repeat samples of {machine}. Remove the duplicates."
            )
        folds[machine] = (
            replace(dataset, recordings=others),
            replace(dataset, recordings=tuple(recordings[index] for index in sorted(own))),
        )
    return folds
