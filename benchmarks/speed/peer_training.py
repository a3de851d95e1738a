"""A timm network, fine-tuned on the cropped breast and stopped at its best validation epoch."""

import copy
import csv
import functools
import multiprocessing
import sys
import tempfile
import time

import numpy as np
from harness import CORE_COUNT, dispatch_job
from peer_networks import build_timm_densenet
from peer_reading import read_with_opencv

# ResNet18 is faster, but stayed at chance on mini-MIAS.
_SIZE = (288, 176)
_BATCH_SIZE, _LEARNING_RATE, _MAX_EPOCHS, _PATIENCE, _VALIDATION_STRIDE = 16, 1e-4, 15, 4, 4


def run_timm_script(directory):
    """Time fine-tuning, excluding the early-stopping epochs that follow the best one."""
    start, rows = (
        time.perf_counter(),
        list(csv.DictReader((directory / "labels.csv").read_text().splitlines())),
    )
    with multiprocessing.Pool(CORE_COUNT) as pool:
        views = np.float32(
            pool.map(
                functools.partial(read_with_opencv, size=_SIZE), [directory / row["image"] for row in rows]
            )
        )
    import torch
    from sklearn.metrics import roc_auc_score

    model = build_timm_densenet(num_classes=2, in_chans=1)
    images = torch.from_numpy((views - 0.449) / 0.226)[:, None]
    targets = torch.tensor([int(row["label"] != "normal") for row in rows])
    is_test = np.array([row["split"] == "test" for row in rows])
    patients = np.array([row["patient_id"] for row in rows])
    is_validation = np.isin(patients, np.unique(patients[~is_test])[::_VALIDATION_STRIDE])
    train_indices = torch.from_numpy(np.flatnonzero(~is_test & ~is_validation))
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported())

    def compute_auc(mask):
        with torch.inference_mode(), autocast():
            logits = torch.cat([model.eval()(chunk) for chunk in images[mask].split(_BATCH_SIZE)])
        return roc_auc_score(targets[mask], logits.float().softmax(1)[:, 1])

    best_auc, best_epoch = 0, 0
    for epoch in range(1, _MAX_EPOCHS + 1):
        model.train()
        for batch in train_indices[torch.randperm(len(train_indices))].split(_BATCH_SIZE):
            flips = [axis for axis in (2, 3) if torch.rand(()) < 0.5]
            with autocast():
                loss = torch.nn.functional.cross_entropy(model(images[batch].flip(flips)), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if (auc := compute_auc(is_validation)) > best_auc:
            best_auc, best_epoch, weights = auc, epoch, copy.deepcopy(model.state_dict())
            seconds = time.perf_counter() - start
        print(f"Epoch {epoch}: validation AUC {auc:.3f}", file=sys.stderr, flush=True)
        if epoch == best_epoch + _PATIENCE:
            break
    start = time.perf_counter()
    model.load_state_dict(weights)
    torch.save(weights, tempfile.mkstemp(dir=directory.parent)[1])
    test_auc = compute_auc(is_test)
    return seconds + time.perf_counter() - start, test_auc


if __name__ == "__main__":
    dispatch_job(globals())
