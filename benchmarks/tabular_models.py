"""Train and convert the models that tabular.py runs. Each is saved with a request and its library's own predictions.

pip install -r benchmarks/export-requirements.txt
python benchmarks/tabular_models.py DIRECTORY [WORD ...]      # WORDs pick models by name
"""

import itertools
import sys
import tempfile
import warnings
import zlib
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import (
    base,
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline

REQUEST_ROWS = 1000
TASKS = {"regression": 0, "binary": 2, "classes": 4}


def generate_table(
    rng, rows, columns=20, classes=0, named=False, missing=0.0, categories=0, dtype=np.float32, targets=1
):
    """Returns features, and a target with interactions and noise. The first three features may be category codes."""
    x = rng.normal(size=(rows + REQUEST_ROWS, columns))
    y = x @ rng.normal(size=(columns, targets)) / 3 + (np.sin(2 * x[:, 0]) * x[:, 1] + rng.normal(size=len(x)))[:, None]
    if categories:
        x[:, :3] = codes = rng.integers(categories, size=(len(x), 3))
        y += rng.normal(size=categories)[codes].sum(1, keepdims=True)
    x[rng.random(x.shape) < missing] = np.nan
    y = y.squeeze()
    if classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    x = x * 10 if np.dtype(dtype).kind == "i" else x
    return x.astype(dtype), np.char.add("class ", y.astype(str)) if named else y


def generate_frame(rng, rows, **settings):
    """Returns string, integer and float columns, each of which becomes a model input."""
    x, y = generate_table(rng, rows, 6, categories=7, **settings)
    x[rng.random(len(x)) < 0.1, 3] = np.nan
    columns = {"town": [f"town é{code:.0f}" for code in x[:, 0]], "kind": [f"k{code:.0f}" for code in x[:, 1]]}
    return pd.DataFrame(columns | {"code": x[:, 2].astype(np.int64), "a": x[:, 3], "b": x[:, 4], "c": x[:, 5]}), y


def generate_texts(rng, rows, classes):
    words = np.array(["The", "and", "of", "Café", *("".join(word) for word in itertools.permutations("Aeknrst", 4))])
    y = rng.integers(classes, size=rows + REQUEST_ROWS)
    documents = ((rng.zipf(1.3, rng.integers(3, 30)) - 1 + 5 * label) % len(words) for label in y)
    return np.array([" ".join(words[indices]) + ", too." for indices in documents], object), y


def convert_sklearn(model, x, zipmap=True, options=None):
    options = ({"zipmap": zipmap} if base.is_classifier(model) else {}) | (options or {})
    return skl2onnx.to_onnx(model, x[:1], options=options or None, target_opset={"": 18, "ai.onnx.ml": 3})


def convert_lightgbm(model, x, **settings):
    return onnxmltools.convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))], **settings)


def convert_xgboost(model, x):
    return onnxmltools.convert_xgboost(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))])


def convert_catboost(model, _x):
    with tempfile.NamedTemporaryFile() as file:
        model.save_model(file.name, format="onnx")
        return onnx.load(file.name)


def make_lgbm(classes, **settings):
    return (lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor)(verbose=-1, n_jobs=1, **settings)


def make_xgb(classes, **settings):
    return (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_jobs=1, **settings)


def make_catboost(classes, **settings):
    kind = catboost.CatBoostClassifier if classes else catboost.CatBoostRegressor
    return kind(verbose=0, thread_count=1, allow_writing_files=False, border_count=32, **settings)


def make_case(model, convert=convert_sklearn, data=generate_table, rows=600, fit=None, **settings):
    return model, convert, partial(data, rows=rows, **settings), fit or {}


def iter_boosted_cases():
    for task, classes in TASKS.items():
        by_task = partial(make_case, rows=2000, classes=classes)
        yield f"lightgbm-{task}", by_task(make_lgbm(classes), convert_lightgbm)
        yield f"lightgbm-{task}-missing", by_task(make_lgbm(classes, n_estimators=40), convert_lightgbm, missing=0.2)
        codes = {"categories": 40, "fit": {"categorical_feature": [0, 1, 2]}}
        yield f"lightgbm-{task}-categories", by_task(make_lgbm(classes, n_estimators=30), convert_lightgbm, **codes)
        bagged = make_lgbm(classes, boosting_type="rf", n_estimators=20, subsample=0.7, subsample_freq=1)
        if classes < 3:  # the converter is wrong for more classes
            yield f"lightgbm-{task}-bagged", by_task(bagged, convert_lightgbm)
        yield f"xgboost-{task}", by_task(make_xgb(classes, n_estimators=50), convert_xgboost)
        yield (
            f"xgboost-{task}-missing",
            by_task(make_xgb(classes, n_estimators=30, max_depth=4), convert_xgboost, missing=0.2),
        )
        yield f"xgboost-{task}-deep", by_task(make_xgb(classes, n_estimators=10, max_depth=14), convert_xgboost)
        yield f"catboost-{task}", by_task(make_catboost(classes, iterations=100), convert_catboost)
        yield (
            f"catboost-{task}-missing",
            by_task(make_catboost(classes, iterations=30, depth=4), convert_catboost, missing=0.2),
        )
        yield f"catboost-{task}-deep", by_task(make_catboost(classes, iterations=10, depth=9), convert_catboost)
    yield "lightgbm-named", make_case(make_lgbm(3, n_estimators=30), convert_lightgbm, classes=3, named=True)
    yield "lightgbm-no-zipmap", make_case(make_lgbm(2), partial(convert_lightgbm, zipmap=False), classes=2)
    yield "lightgbm-split-sums", make_case(make_lgbm(0), partial(convert_lightgbm, split=30))
    yield (
        "lightgbm-ranker",
        make_case(lightgbm.LGBMRanker(verbose=-1), convert_lightgbm, classes=4, fit={"group": [20] * 30}),
    )
    yield "lightgbm-poisson", make_case(make_lgbm(0, objective="poisson"), convert_lightgbm, classes=4)
    yield "xgboost-logistic", make_case(make_xgb(0, objective="reg:logistic"), convert_xgboost, classes=2)
    yield "xgboost-forest", make_case(xgboost.XGBRFClassifier(n_estimators=20, n_jobs=1), convert_xgboost, classes=2)
    yield "catboost-named", make_case(make_catboost(3, iterations=30), convert_catboost, classes=3, named=True)


def iter_forest_cases():
    for task, classes in TASKS.items():
        suffix = "Classifier" if classes else "Regressor"
        yield f"sklearn-tree-{task}", make_case(getattr(tree, f"DecisionTree{suffix}")(), classes=classes)
        for name in "RandomForest", "ExtraTrees", "GradientBoosting", "AdaBoost", "Bagging":
            yield (
                f"sklearn-{name}-{task}",
                make_case(getattr(ensemble, name + suffix)(n_estimators=20), classes=classes),
            )
        histograms = getattr(ensemble, f"HistGradientBoosting{suffix}")(max_iter=20)
        yield f"sklearn-histograms-{task}", make_case(histograms, classes=classes, missing=0.1)
    forest = partial(ensemble.RandomForestClassifier, 10)
    yield "sklearn-forest-named", make_case(forest(), classes=3, named=True)
    yield "sklearn-forest-integers", make_case(forest(), classes=3, dtype=np.int64)
    yield "sklearn-forest-doubles", make_case(forest(), classes=2, dtype=np.float64)
    yield "sklearn-forest-targets", make_case(ensemble.RandomForestRegressor(10), targets=5)
    yield "sklearn-tree-wide", make_case(tree.DecisionTreeRegressor(max_features=20), columns=1000)
    yield "sklearn-isolation", make_case(ensemble.IsolationForest(n_estimators=10))


def iter_other_cases():
    no_zipmap = partial(convert_sklearn, zipmap=False)
    for task, classes in list(TASKS.items())[1:]:
        yield f"sklearn-logistic-{task}", make_case(linear_model.LogisticRegression(), classes=classes)
        yield (
            f"sklearn-logistic-{task}-no-zipmap",
            make_case(linear_model.LogisticRegression(), no_zipmap, classes=classes),
        )
        yield f"sklearn-sgd-{task}", make_case(linear_model.SGDClassifier(loss="log_loss"), classes=classes)
        yield f"sklearn-linear-svc-{task}", make_case(svm.LinearSVC(), convert_without_options, classes=classes)
        yield f"sklearn-svc-{task}-votes", make_case(svm.SVC(), no_zipmap, classes=classes)
        for kernel in "rbf", "poly", "linear", "sigmoid":
            yield f"sklearn-svc-{kernel}-{task}", make_case(svm.SVC(kernel=kernel, probability=True), classes=classes)
    yield "sklearn-svc-named", make_case(svm.SVC(probability=True), classes=3, named=True)
    yield "sklearn-logistic-named", make_case(linear_model.LogisticRegression(), classes=3, named=True)
    yield (
        "sklearn-logistic-doubles",
        make_case(linear_model.LogisticRegression(), no_zipmap, classes=3, dtype=np.float64),
    )
    yield "sklearn-svr", make_case(svm.SVR())
    yield "sklearn-svr-poly", make_case(svm.NuSVR(kernel="poly"))
    yield "sklearn-one-class", make_case(svm.OneClassSVM())
    yield "sklearn-ridge", make_case(linear_model.Ridge())
    yield "sklearn-ridge-targets", make_case(linear_model.Ridge(), targets=3)
    members = [("linear", linear_model.LogisticRegression()), ("forest", ensemble.RandomForestClassifier(10))]
    yield (
        "sklearn-voting",
        make_case(ensemble.VotingClassifier(members, voting="soft", flatten_transform=False), classes=3),
    )
    yield "sklearn-stacking", make_case(ensemble.StackingClassifier(members, cv=2), classes=3)
    yield "sklearn-one-vs-rest", make_case(multiclass.OneVsRestClassifier(linear_model.LogisticRegression()), classes=3)
    yield "sklearn-discriminant", make_case(discriminant_analysis.LinearDiscriminantAnalysis(), classes=3)
    yield (
        "sklearn-ridge-classes",
        make_case(linear_model.RidgeClassifier(), convert_without_options, classes=3, named=True),
    )
    yield "sklearn-poisson", make_case(linear_model.PoissonRegressor(), classes=4)
    yield "sklearn-linear-svr", make_case(svm.LinearSVR())
    yield "sklearn-means", make_case(cluster.KMeans(5))
    yield "sklearn-mixture", make_case(mixture.GaussianMixture(3))
    yield (
        "sklearn-process",
        make_case(gaussian_process.GaussianProcessRegressor(optimizer=None), rows=100, columns=3, dtype=np.float64),
    )
    yield "sklearn-neighbours-classes", make_case(neighbors.KNeighborsClassifier(), rows=200, classes=3)
    yield "sklearn-bayes", make_case(naive_bayes.GaussianNB(), classes=3)
    yield "sklearn-network", make_case(neural_network.MLPClassifier(max_iter=30), classes=3)
    yield "sklearn-neighbours", make_case(neighbors.KNeighborsRegressor(), rows=200)
    yield "sklearn-calibrated", make_case(calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), classes=3)


def convert_without_options(model, x):
    return skl2onnx.to_onnx(model, x[:1], target_opset=18)


def iter_pipeline_cases():
    steps = {
        "standard": preprocessing.StandardScaler(),
        "robust": preprocessing.RobustScaler(),
        "min-max": preprocessing.MinMaxScaler(),
        "normalizer": preprocessing.Normalizer(),
        "binarizer": preprocessing.Binarizer(),
        "bins": preprocessing.KBinsDiscretizer(3, encode="ordinal"),
        "components": decomposition.PCA(5),
        "products": preprocessing.PolynomialFeatures(interaction_only=True),
        "power": preprocessing.PowerTransformer(),
        "best": feature_selection.SelectKBest(k=5),
    }
    for name, step in steps.items():
        yield f"pipeline-{name}", make_case(make_pipeline(step, linear_model.LogisticRegression()), classes=3)
    scaled = partial(make_pipeline, preprocessing.StandardScaler())
    codes = preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first")
    yield "pipeline-codes", make_case(make_pipeline(codes, linear_model.Ridge()), columns=3, categories=9)
    yield "pipeline-integers", make_case(scaled(linear_model.Ridge()), dtype=np.int64)
    yield "pipeline-imputer", make_case(make_pipeline(impute.SimpleImputer(), linear_model.Ridge()), missing=0.2)
    for name, encoder in ("one-hot", preprocessing.OneHotEncoder), ("ordinal", preprocessing.OrdinalEncoder):
        for kind, estimator in (
            ("linear", linear_model.LogisticRegression()),
            ("forest", ensemble.RandomForestClassifier(20)),
        ):
            numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
            parts = [(encoder(), ["town", "kind"]), (encoder(), ["code"]), (numbers, ["a", "b", "c"])]
            model = make_pipeline(compose.make_column_transformer(*parts), estimator)
            yield f"pipeline-{name}-{kind}", make_case(model, data=generate_frame, classes=2)
    vectorizers = {
        "counts": CountVectorizer(),
        "tf-idf": TfidfVectorizer(),
        "pairs": TfidfVectorizer(ngram_range=(1, 2), max_features=2000, sublinear_tf=True),
        "stop-words": TfidfVectorizer(stop_words=["the", "and", "of"]),
        "letters": CountVectorizer(analyzer="char", ngram_range=(1, 2)),
    }
    for name, vectorizer in vectorizers.items():
        model = make_pipeline(vectorizer, linear_model.LogisticRegression())
        yield f"text-{name}", make_case(model, convert_text_pipeline, generate_texts, classes=3)
    model = make_pipeline(CountVectorizer(token_pattern=r"\b[A-Za-z]\w+\b"), naive_bayes.MultinomialNB())
    yield "text-own-pattern", make_case(model, convert_text_pipeline, generate_texts, classes=3)


def convert_text_pipeline(model, _x):
    types = [("X", skl2onnx.common.data_types.StringTensorType([None]))]
    return skl2onnx.to_onnx(model, initial_types=types, options={id(model[0]): {"locale": "C.UTF-8"}}, target_opset=18)


def iter_large_cases():
    """Larger ensembles, to measure throughput on large batches."""
    large = partial(make_case, convert=convert_lightgbm, rows=8000, columns=30)
    no_zipmap, forest = partial(convert_sklearn, zipmap=False), ensemble.RandomForestClassifier
    lightgbm_no_zipmap = partial(convert_lightgbm, zipmap=False)
    yield "shape-stumps", large(make_lgbm(0, n_estimators=300, num_leaves=2))
    yield "shape-255-leaves", large(make_lgbm(0, num_leaves=255, min_child_samples=5))
    yield "shape-1000-leaves", large(make_lgbm(0, n_estimators=40, num_leaves=1000, min_child_samples=2))
    yield "shape-many-thresholds", large(make_lgbm(0, n_estimators=300, max_bin=4000), columns=8)
    yield "shape-missing", large(make_lgbm(0, n_estimators=200), missing=0.2)
    yield "shape-categories", large(make_lgbm(0), categories=100, fit={"categorical_feature": [0, 1, 2]})
    yield (
        "shape-30-classes-boosted",
        large(make_lgbm(30, n_estimators=15, num_leaves=15), convert=lightgbm_no_zipmap, classes=30),
    )
    yield "shape-30-classes-forest", large(forest(30, max_depth=10), convert=no_zipmap, classes=30, rows=3000)
    yield "shape-unlimited-depth", large(ensemble.RandomForestRegressor(50, max_features=5), convert=no_zipmap)
    yield "shape-unlimited-classes", large(forest(50), convert=no_zipmap, classes=3)
    yield "shape-xgboost", large(make_xgb(2, n_estimators=100, max_depth=8), convert=convert_xgboost, classes=2)
    yield "shape-catboost", large(make_catboost(0, iterations=300), convert=convert_catboost)


def train_and_save(path, model, convert, data, fit):
    seed = zlib.crc32(path.stem.encode()) >> 1
    np.random.seed(seed)
    x, y = data(np.random.default_rng(seed))
    model.fit(x[REQUEST_ROWS:], y[REQUEST_ROWS:], **fit)
    proto, x = convert(model, x), x[:REQUEST_ROWS]
    if isinstance(x, pd.DataFrame):
        arrays = {name: x[[name]].to_numpy() for name in x}
    else:
        arrays = {proto.graph.input[0].name: x}
    arrays = {f"input {name}": array for name, array in arrays.items()} | {"prediction": np.asarray(model.predict(x))}
    if hasattr(model, "predict_proba"):
        arrays["probabilities"] = model.predict_proba(x)
    np.savez(path.with_suffix(".npz"), **{k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()})
    onnx.save(proto, path)


def main(directory, *words):
    warnings.simplefilter("ignore")
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, parts in itertools.chain(
        iter_large_cases(), iter_boosted_cases(), iter_forest_cases(), iter_other_cases(), iter_pipeline_cases()
    ):
        path = Path(directory, f"{name}.onnx")
        if not path.exists() and any(word in name for word in words or [""]):
            try:
                train_and_save(path, *parts)
            except Exception as error:  # the converters lag behind the libraries
                print(f"{name} does not convert: {str(error)[:200]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
