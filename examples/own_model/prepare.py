"""Create the example's inputs: simulated recordings in calibration/, and a trained model in pump.pth."""

from pathlib import Path

import numpy as np
import torch
from network import PumpNet

from edgediag.signals.simulator import simulate, write_wav_folders

write_wav_folders(simulate(seed=1), Path("calibration"))

training, rng = simulate(seed=0), np.random.default_rng(0)
signals = [torch.from_numpy(recording.stacked(["vibration", "acoustic"])) for recording in training.recordings]
labels = torch.tensor([training.classes.index(recording.label) for recording in training.recordings])
torch.manual_seed(0)
model = PumpNet(len(training.classes))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=250)
for _ in range(250):
    starts = [rng.integers(signal.shape[1] - 2048) for signal in signals]
    windows = torch.stack([signal[:, start : start + 2048] for signal, start in zip(signals, starts, strict=True)])
    windows = (windows - windows.mean(-1, keepdim=True)) / windows.std(-1, keepdim=True)
    optimizer.zero_grad()
    torch.nn.functional.nll_loss(model(windows).log(), labels).backward()
    optimizer.step()
    schedule.step()
torch.save({"epoch": 1, "state_dict": model.state_dict()}, "pump.pth")
