"""The calcification paper's steps, in scikit-image, pyradiomics and scikit-learn."""

import multiprocessing
import time

import numpy as np
from harness import CORE_COUNT, dispatch_job, time_function

_MORPHOLOGICAL_COUNT = 200


def run_skimage_recipe(directory):
    """Time the recipe with decomposed footprints and distance transforms; otherwise it takes minutes."""
    from skimage import filters, measure, morphology

    def get_largest_component(mask):
        regions = measure.label(mask)
        return regions == np.bincount(regions[mask]).argmax()

    def find_box():
        interior = morphology.isotropic_erosion(get_largest_component(grey > 20), 100)
        heights = morphology.white_tophat(grey, morphology.disk(8, decomposition="sequence"))
        spots = interior & (heights > filters.threshold_otsu(heights[interior]))
        rows, columns = np.nonzero(get_largest_component(morphology.isotropic_dilation(spots, 100)))
        return columns.min(), rows.min(), columns.max(), rows.max()

    grey = (np.load(directory / "pixels.npy") >> 8).astype(np.uint8)
    return time_function(find_box)


def _extract_radiomics(levels):
    import SimpleITK
    from radiomics import firstorder, glcm, glrlm, glszm

    image, mask = (SimpleITK.GetImageFromArray(array.astype(np.int32)) for array in (levels, levels > 0))
    families = {
        firstorder.RadiomicsFirstOrder: "Variance",
        glcm.RadiomicsGLCM: "Idm",
        glrlm.RadiomicsGLRLM: "RunEntropy",
        glszm.RadiomicsGLSZM: "ZoneEntropy",
    }
    excluded = {"MCC", "Imc2", "Id", "Idn", "Idmn", "JointAverage", "SumAverage", "SumSquares"}
    values = []
    for family, checked_feature in families.items():
        extractor = family(image, mask, binWidth=1)
        for name, deprecated in family.getFeatureNames().items():
            if not deprecated and name not in excluded:
                extractor.enableFeatureByName(name)
        values.append(float(extractor.execute()[checked_feature]))
    return values


def run_pyradiomics(directory):
    levels = np.load(directory / "crops.npz")["levels"]
    with multiprocessing.Pool(CORE_COUNT) as pool:
        seconds, values = time_function(lambda: pool.map(_extract_radiomics, levels, 10))
    return seconds / len(levels), values


def run_sklearn_search(directory):
    from sklearn.cross_decomposition import CCA
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
    from sklearn.preprocessing import QuantileTransformer, StandardScaler
    from sklearn.svm import SVC

    arrays = dict(np.load(directory / "crops.npz"))
    start, aucs, targets = time.perf_counter(), [], arrays["targets"]
    for fold in range(10):
        train = arrays["folds"] != fold
        ranker = QuantileTransformer(n_quantiles=train.sum()).fit(arrays["handcrafted"][train])
        deep, ranks = (
            StandardScaler().fit(values[train]).transform(values)
            for values in (arrays["deep"], ranker.transform(arrays["handcrafted"]))
        )
        sets = [deep]
        for family in (ranks[:, :_MORPHOLOGICAL_COUNT], ranks[:, _MORPHOLOGICAL_COUNT:], ranks):
            weights = CCA(1).fit(deep[train], family[train]).x_weights_[:, 0]
            sets += [
                family,
                np.hstack([deep, family]),
                deep[:, np.argsort(-abs(weights))[: len(weights) // 10]],
            ]
        for values in sets:
            grid = {"C": [1, 3, 10, 30], "gamma": np.array([0.03, 0.1, 0.4]) / values.shape[1]}
            search = GridSearchCV(
                SVC(class_weight="balanced"),
                grid,
                scoring="roc_auc",
                n_jobs=CORE_COUNT,
                cv=StratifiedGroupKFold(5),
            )
            search.fit(values[train], targets[train], groups=arrays["patients"][train])
            aucs.append(roc_auc_score(targets[~train], search.decision_function(values[~train])))
    return time.perf_counter() - start, np.mean(aucs)


if __name__ == "__main__":
    dispatch_job(globals())
