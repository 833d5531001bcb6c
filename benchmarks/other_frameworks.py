"""Train a Keras and a scikit-learn teacher on the motor's vibration, and export them as the manual says.

Run it before `architectures.py`, in a separate environment:
pip install tensorflow-cpu tf2onnx scikit-learn skl2onnx soundfile
"""

import os
from pathlib import Path

import keras
import numpy as np
import skl2onnx
import soundfile
from sklearn.neural_network import MLPClassifier

ROOT = Path(__file__).parents[1]
TRAIN_DIRECTORY = Path(os.environ.get("EDGEDIAG_DATA", ROOT.parent / "shared")) / "tasks/motor/train"
OUT, WINDOW = ROOT / "benchmarks/out", 2048

windows, labels = [], []
for label, class_directory in enumerate(sorted(TRAIN_DIRECTORY.iterdir())):
    for file in sorted(class_directory.iterdir()):
        file_windows = np.lib.stride_tricks.sliding_window_view(soundfile.read(file, dtype="float32")[0][:, 0], WINDOW)[
            ::512
        ]
        windows.append(
            (file_windows - file_windows.mean(1, keepdims=True)) / file_windows.std(1, ddof=1, keepdims=True)
        )
        labels += [label] * len(file_windows)
x, y = np.concatenate(windows), np.array(labels)
OUT.mkdir(exist_ok=True)

keras.utils.set_random_seed(0)
layers = [keras.Input((WINDOW, 1))]
for width, kernel, stride in ((32, 64, 8), (64, 3, 1), (64, 3, 1)):
    layers += [keras.layers.Conv1D(width, kernel, stride, "same", activation="relu"), keras.layers.MaxPool1D()]
model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(8, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x[..., None], y, epochs=6, verbose=2)
model.save(OUT / "keras.keras")
loaded = keras.saving.load_model(OUT / "keras.keras")
loaded(keras.ops.zeros((1, *loaded.input_shape[1:])))  # Keras exports only a model that has been called
loaded.export(str(OUT / "keras.onnx"), format="onnx")

spectra = np.log(np.abs(np.fft.rfft(x))[:, : WINDOW // 2] + 1e-6).astype(np.float32)
classifier = MLPClassifier((256,), max_iter=30, random_state=0).fit(spectra, y)
(OUT / "scikit-learn.onnx").write_bytes(skl2onnx.to_onnx(classifier, spectra[:1]).SerializeToString())
