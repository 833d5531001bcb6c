"""The same job as compress.toml, on a live module, and then a diagnosis with one sensor missing."""

import soundfile
import torch
from network import PumpNet

import edgediag

model = PumpNet(classes=6)
model.load_state_dict(torch.load("pump.pth")["state_dict"])
bundle = edgediag.compress(
    model,
    "calibration",
    out="pump-edge",
    force=True,
    window=2048,
    normalize="zscore",
    modality={"vibration": 0, "acoustic": 1},
    rare=["broken_rotor_bar"],
)
print(bundle.manifest.verdict)

samples, _ = soundfile.read("calibration/outer_race/simulated_00.wav", dtype="float32")
print(edgediag.Diagnoser("pump-edge").predict(vibration=samples[:2048, 0]))
