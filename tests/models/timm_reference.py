"""Record timm's features for a synthetic image, so that the tests need no PyTorch.

Usage, where timm is installed: python tests/models/timm_reference.py
"""

import json
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).with_suffix(".json")
FEATURE_STRIDE = 16


def make_reference_image():
    y, x = np.indices((224, 160))
    return (0.5 + 0.3 * np.sin(x * y / 300) + 0.2 * np.cos(x / 3 + y / 11)).astype(np.float32)


if __name__ == "__main__":
    import timm
    import torch

    reference = {}
    for name in ("densenet121.tv_in1k", "densenet121.ra_in1k"):
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        features = model((torch.from_numpy(make_reference_image())[None, None] - mean) / std)[0]
        reference[f"timm/{name}"] = [round(value, 6) for value in features[::FEATURE_STRIDE].tolist()]
    name = "resnet18.a1_in1k"
    model = timm.create_model(name, pretrained=True, features_only=True, out_indices=(3,)).eval()
    features = model(torch.from_numpy(make_reference_image()).expand(1, 3, -1, -1))[0][0].mean((1, 2))
    reference[f"timm/{name}"] = [round(value, 6) for value in features[::FEATURE_STRIDE].tolist()]
    REFERENCE_PATH.write_text(json.dumps(reference) + "\n")
