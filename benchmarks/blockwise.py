"""Block-wise training: peak memory against other training strategies, and federated accuracy against baselines."""

import argparse
import json

from tasks import MOTOR, ROOT, TEACHERS, print_table
from training_memory import STRATEGIES, measure_in_subprocess

import edgediag

NETWORKS = ("se_resnet", "two_branch", "resnet", "branches")  # two benchmark teachers, and the built-ins of their kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="0 measures the memory only")
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--json", action="store_true", help="without checkpointing and the smaller batch")
    arguments, data_path = parser.parse_args(), MOTOR.resolve_path("train")

    memory = {
        name: {
            strategy: measure_in_subprocess(name, strategy) for strategy in STRATEGIES[: 2 if arguments.json else None]
        }
        for name in NETWORKS
    }
    ratios = {
        name: by_strategy["block-wise"]["peak_mb"] / by_strategy["end to end"]["peak_mb"]
        for name, by_strategy in memory.items()
    }
    methods = {}
    if arguments.seeds:
        scenario = ROOT / "examples/scenarios/motor-memory.toml"
        methods = edgediag.simulate(
            scenario, data=data_path, seeds=arguments.seeds, ablations=arguments.ablations
        ).methods
    if arguments.json:
        accuracy = {name: result.accuracy for name, result in methods.items()}
        print(
            json.dumps(
                {
                    "memory_ratio": max(ratios[name] for name in NETWORKS if name in TEACHERS),
                    "memory_ratios": ratios,
                    "accuracy": accuracy,
                    "memory": memory,
                }
            )
        )
        return
    rows = [
        [
            name,
            *(f"{result['peak_mb']:.0f} MB, {result['seconds']:.2f} s" for result in by_strategy.values()),
            f"{ratios[name]:.2f}",
            by_strategy["block-wise"]["blocks"],
        ]
        for name, by_strategy in memory.items()
    ]
    print_table(["network", *STRATEGIES, "ratio", "blocks"], rows)
    rows = [
        [
            name,
            100 * result.accuracy,
            ", ".join(f"{100 * seed['accuracy']:.1f}" for seed in result.per_seed),
            f"{result.sites:.0f}",
            f"{result.bytes_sent / 1e6:.0f}",
            result.facts,
        ]
        for name, result in methods.items()
    ]
    print_table(["method", "accuracy", "per seed", "sites", "MB sent", "facts"], rows)


if __name__ == "__main__":
    main()
