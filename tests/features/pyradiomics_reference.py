"""Record pyradiomics' features for a synthetic region, so that the tests need not install it.

Usage, where pyradiomics is installed: python tests/features/pyradiomics_reference.py
"""

import json
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).with_suffix(".json")


def make_grey_levels():
    """Return grey levels from 1 to 8 inside a disk, and 0 outside."""
    y, x = np.indices((40, 50))
    waves = 4.5 + 2.4 * np.sin(x * y / 90) + 1.5 * np.cos(x / 2 + y / 5)
    return (np.clip(np.rint(waves), 1, 8) * (np.hypot(y - 20, x - 24) < 22)).astype(np.uint8)


if __name__ == "__main__":
    import SimpleITK
    from radiomics import firstorder, glcm, glrlm, glszm

    image, mask = (
        SimpleITK.GetImageFromArray(part.astype(np.int32))
        for part in (make_grey_levels(), make_grey_levels() > 0)
    )
    families = {
        "first_order": firstorder.RadiomicsFirstOrder,
        "co_occurrence": glcm.RadiomicsGLCM,
        "run_length": glrlm.RadiomicsGLRLM,
        "size_zone": glszm.RadiomicsGLSZM,
    }
    reference = {
        name: {key: float(value) for key, value in family(image, mask, binWidth=1).execute().items()}
        for name, family in families.items()
    }
    REFERENCE_PATH.write_text(json.dumps(reference, indent=1) + "\n")
