"""`edgediag inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgediag.cli import options
from edgediag.cli.option_sets import with_option_sets
from edgediag.cli.output import format_percent, make_table, print_json, print_warning, stderr, stdout, to_plain_text
from edgediag.cli.teacher_options import (
    SearchOptions,
    TeacherOptions,
    collect_options,
    load_model_from_options,
    load_preprocessing_from_options,
    require_torch,
)

if TYPE_CHECKING:
    from edgediag.compression.inspection import Inspection


@with_option_sets
def inspect(
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="A teacher, a bundle or a knowledge file.")],
    teacher: TeacherOptions,
    search: SearchOptions,
    as_json: options.Json = False,
) -> None:
    """Show what can be pruned, what is locked and why.

    It takes the options of `compress`, and needs no recordings. For a bundle or knowledge file, it shows the content.

    \b
    Example:
      edgediag inspect net.pth --model models.py:Net --window 2048
    """
    if weights.is_dir():
        _print_manifest(weights, as_json)
        return
    require_torch()
    from edgediag.cli.federate_output import print_knowledge
    from edgediag.federation.knowledge import KNOWLEDGE, read_knowledge

    if KNOWLEDGE.is_file(weights):
        print_knowledge(read_knowledge([weights])[str(weights)], weights, as_json)
        return
    with stderr.status("Capturing the model"):
        inspection = _inspect_teacher(weights, collect_options(teacher, search))
    if as_json:
        print_json(inspection)
        return
    table = make_table("", "layer", "kind", "width", "parameters", "MACs", "group", text_columns=2)
    for layer in inspection.layers:
        groups = ", ".join([*(str(index + 1) for index in layer.groups), *["locked"] * bool(layer.locked)])
        table.add_row(
            to_plain_text(layer.name),
            layer.kind,
            str(layer.width or ""),
            f"{layer.parameters:,}",
            f"{layer.macs:,}",
            groups,
        )
    stdout.print(table, "")
    for layer in inspection.layers:
        if layer.locked:
            stdout.print(to_plain_text(f"{layer.name} is locked: {layer.locked}."))
    stdout.print(
        f"\n{inspection.parameters:,} parameters, {inspection.macs:,} MACs, of which "
        f"{format_percent(inspection.prunable_fraction)} are prunable.\nLayers of one group lose the same channels."
    )


def _inspect_teacher(weights: Path, values: dict[str, Any]) -> "Inspection":
    from edgediag.cli.model_files import parse_compress_settings
    from edgediag.compression.inspection import capture_without_data, inspect_graph
    from edgediag.importers.checkpoint import copy_for_inference
    from edgediag.importers.network import get_recorded_spec
    from edgediag.spec.modalities import parse_modalities
    from edgediag.training.data import load_labelled_dataset

    model, preprocess = (
        copy_for_inference(load_model_from_options(weights, values)),
        load_preprocessing_from_options(values),
    )
    recorded = get_recorded_spec(model)
    settings = parse_compress_settings(values if recorded else {"normalize": "none"} | values, recorded)
    channels = {modality.name: len(modality.columns) for modality in parse_modalities(settings.modality)}
    sample_rate = settings.sample_rate
    if recorded:
        channels, sample_rate = recorded.channels, recorded.sample_rate
    elif "calibration" in values:
        dataset = load_labelled_dataset(values["calibration"], settings)
        channels, sample_rate = dataset.channels, dataset.rate
    teacher = capture_without_data(model, channels, settings.window, sample_rate, settings.normalize, preprocess)
    return inspect_graph(teacher.graph())


def _print_manifest(path: Path, as_json: bool) -> None:
    from edgediag.cli.summary import print_bundle
    from edgediag.storage.bundle import open_bundle
    from edgediag.storage.page import PAGE, is_edited

    bundle = open_bundle(path)
    manifest = bundle.manifest
    if is_edited(path / PAGE):
        print_warning(f"{path / PAGE} was changed or cut short. `edgediag report --force` writes it again.")
    if not as_json:
        rate_text = f" at {manifest.sample_rate:g} Hz" if manifest.sample_rate else ""
        stdout.print(
            to_plain_text(f"Classes: {', '.join(manifest.classes)}"),
            to_plain_text(f"Windows of {manifest.window:,} samples{rate_text}, normalised by {manifest.normalization}"),
            to_plain_text(f"Recipe {manifest.recipe}, seed {manifest.seed}, format version {manifest.format_version}"),
            "",
            sep="\n",
        )
    print_bundle(bundle, as_json)
