"""Helpers of `evaluate` and `inspect` for a checkpoint, teacher file or ONNX file, as opposed to a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.cli.teacher_options import load_model_from_options, load_preprocessing_from_options
from edgediag.compression.settings import Settings, parse_settings
from edgediag.evaluation.guards import resolve_rare_and_healthy_classes
from edgediag.evaluation.metrics import Scores
from edgediag.evaluation.modes import score_modes
from edgediag.importers.adapter import adapt_model
from edgediag.importers.checkpoint import copy_for_inference
from edgediag.importers.network import get_recorded_spec
from edgediag.importers.teacher import Preprocessor, make_classifier
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.model import ModelSpec
from edgediag.spec.settings import select_settings
from edgediag.training.data import build_spec, load_labelled_dataset


def parse_compress_settings(values: Mapping[str, Any], recorded: ModelSpec | None) -> Settings:
    """Return the `compress` settings among the options in `values`, completed from `recorded`, if that is given."""
    return parse_settings(select_settings(values, Settings), recorded)


def score_model_file(path: Path, values: dict[str, Any], data: Path, hop: int | None) -> dict[str, Scores]:
    """Return the scores, by mode, of the model at `path` on the recordings in `data`, with the options in `values`."""
    model = copy_for_inference(load_model_from_options(path, values))
    preprocess, settings = (
        load_preprocessing_from_options(values),
        parse_compress_settings(values, get_recorded_spec(model)),
    )
    dataset = load_labelled_dataset(data, settings, get_recorded_spec(model))
    preprocessor = Preprocessor(build_spec(dataset, settings), preprocess)
    windows, labels = map(
        torch.from_numpy, sample_balanced_windows(dataset, 64, settings.window, np.random.default_rng(0))
    )
    adapter = adapt_model(model, preprocessor(windows), labels, len(dataset.classes))
    models = {
        format_mode_name(sensors): make_classifier(adapter.compute_logits, preprocessor, sensors)
        for sensors in preprocessor.spec.list_modes()
    }
    return score_modes(
        models, dataset, settings.window, hop, resolve_rare_and_healthy_classes(dataset, (), settings.healthy)[1]
    )
