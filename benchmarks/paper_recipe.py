"""The size and accuracy of each benchmark teacher's student under `--recipe paper`, in the mode with every sensor."""

import argparse
import time

from tasks import OUT, TEACHERS, WINDOW, compress_first_mode, print_table, score_bundle_modes

from edgediag import Diagnoser
from edgediag.importers.checkpoint import load_model


def measure_teacher(name: str, seed: int) -> list[object]:
    teacher, start = TEACHERS[name], time.process_time()
    task, model = teacher.task, load_model(teacher.weights, teacher.source, teacher.arguments)
    settings = {"window": WINDOW, "normalize": "zscore", "modality": task.modalities, "rare": task.rare}
    bundle = compress_first_mode(model, task, OUT / f"paper-{name}-{seed}", recipe="paper", seed=seed, **settings)
    seconds = time.process_time() - start
    (mode,) = Diagnoser(bundle).manifest.modes.values()
    ((accuracy, rare_recall, *_),) = score_bundle_modes(bundle, task).values()
    parameter_ratio = mode.size.parameters / sum(tensor.numel() for tensor in model.parameters())
    return [
        name,
        seed,
        f"{parameter_ratio:.3f}",
        f"{mode.size.macs:,}",
        f"{accuracy:.1f} / {rare_recall:.1f}",
        round(seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teachers", nargs="*", default=list(TEACHERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    rows = [measure_teacher(name, seed) for name in arguments.teachers for seed in arguments.seeds]
    print_table(["teacher", "seed", "share of the parameters", "MACs", "accuracy / rare recall", "CPU s"], rows)


if __name__ == "__main__":
    main()
