"""32 models as a bank or a churn team builds them, on any table of numbers and text.

Each builder returns the model with the question that is asked of it, and with a plain test of an
answer that uses only the model's own `predict`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import category_encoders
import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier
from feature_engine.discretisation import EqualFrequencyDiscretiser
from feature_engine.encoding import RareLabelEncoder, WoEEncoder
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from interpret.glassbox import ExplainableBoostingClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from optbinning import BinningProcess, Scorecard
from sklearn import ensemble, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from statsmodels.formula.api import logit
from torch import nn
from xgboost import XGBClassifier


class Deployed(NamedTuple):
    model: Any
    table: pd.DataFrame  # of its features, as it was trained on them
    keys: dict[str, Any]  # of `explain`
    holds: Callable[[pd.DataFrame], np.ndarray]


class Data(NamedTuple):
    """No number is negative, and some columns are text."""

    table: pd.DataFrame
    labels: np.ndarray  # 0 or 1
    trees: int = 100  # the size of each model

    @property
    def text(self) -> list[str]:
        return list(self.table.select_dtypes(exclude=["number", "bool"]))

    @property
    def numbers(self) -> list[str]:
        """Those with the most distinct values first."""
        counts = self.table.select_dtypes("number").nunique()
        return list(counts.sort_values(ascending=False, kind="stable").index)

    def with_categories(self) -> pd.DataFrame:
        return self.table.astype(dict.fromkeys(self.text, "category"))

    def one_hot(self, numbers: Any = "passthrough") -> Any:
        encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return make_column_transformer((encoder, self.text), remainder=numbers)

    def scaled(self, *steps: Any) -> Any:
        return self.one_hot(make_pipeline(*steps, preprocessing.StandardScaler()))

    def xgboost(self, **options: Any) -> Any:
        return XGBClassifier(n_estimators=self.trees, max_depth=4, n_jobs=1, **options)

    def lightgbm(self, kind: type = LGBMClassifier, **options: Any) -> Any:
        return kind(n_estimators=self.trees, num_leaves=15, n_jobs=1, verbose=-1, **options)

    def forest(self) -> Any:
        return ensemble.RandomForestClassifier(self.trees, max_depth=5, random_state=0)

    def classifier(self, *steps: Any, table: pd.DataFrame | None = None) -> Deployed:
        table = self.table if table is None else table
        model = (make_pipeline(*steps) if steps[1:] else steps[0]).fit(table, self.labels)
        return Deployed(model, table, {"target": {"class": 1}}, lambda x: model.predict(x) == 1)

    def regressor(self, model: Any) -> Deployed:
        """It predicts an amount, which must come into the upper half."""
        table, amounts = self.table.drop(columns=self.numbers[0]), self.table[self.numbers[0]]
        model.fit(table, amounts.astype(float))
        least = float(np.quantile(model.predict(table), 0.6))
        keys = {"target": {"at_least": least}}
        return Deployed(model, table, keys, lambda rows: model.predict(rows) >= least)


def smote(data: Data) -> Deployed:
    steps = data.scaled(), SMOTE(random_state=0), data.xgboost()
    return data.classifier(make_sampling_pipeline(*steps))


def lightgbm_with_categories(data: Data) -> Deployed:
    table, first = data.with_categories(), data.numbers[0]
    table[first] = table[first].mask(np.arange(len(table)) % 10 == 0)
    signs = [int(name == data.numbers[1]) for name in table]
    return data.classifier(data.lightgbm(monotone_constraints=signs), table=table)


def searched_forest(data: Data) -> Deployed:
    grid = {"randomforestclassifier__max_depth": [4, 6]}
    return data.classifier(GridSearchCV(make_pipeline(data.one_hot(), data.forest()), grid, cv=2))


def target_encoder(data: Data) -> Deployed:
    encoder = preprocessing.TargetEncoder(), data.text
    return data.classifier(
        make_column_transformer(encoder, remainder="passthrough"), data.lightgbm()
    )


def dummies(data: Data) -> Deployed:
    levels = {name: sorted(set(data.table[name])) for name in data.text}
    types = {name: pd.CategoricalDtype(own) for name, own in levels.items()}
    model = data.xgboost().fit(pd.get_dummies(data.table), data.labels)
    order = [*data.table.drop(columns=data.text), *data.text]
    keys = {"target": {"class": 1}, "features": {"order": order}}
    keys["feature"] = {name: {"levels": own} for name, own in levels.items()}
    return Deployed(
        model, data.table, keys, lambda rows: model.predict(pd.get_dummies(rows.astype(types))) == 1
    )


def xgboost_with_categories(data: Data) -> Deployed:
    return data.classifier(data.xgboost(enable_categorical=True), table=data.with_categories())


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return torch.relu(values + self.block(values))


class Inputs(nn.Module):
    """Standardizes its inputs, and perhaps takes the last one as the code of a category."""

    def __init__(self, cells: torch.Tensor, embeds: bool) -> None:
        super().__init__()
        numbers = cells[:, :-1] if embeds else cells
        self.register_buffer("mean", numbers.mean(0))
        self.register_buffer("scale", numbers.std(0) + 1e-6)
        self.embedding = nn.Embedding(int(cells[:, -1].max()) + 1, 3) if embeds else None

    def forward(self, cells: torch.Tensor) -> torch.Tensor:
        if self.embedding is None:
            return (cells - self.mean) / self.scale
        numbers = (cells[:, :-1] - self.mean) / self.scale
        return torch.cat([numbers, self.embedding(cells[:, -1].long())], 1)


def module(data: Data, layers: Callable[[int], list[nn.Module]], embeds: bool = False) -> Deployed:
    category = data.text[-1]
    table, levels = data.table[[*data.numbers, category]], sorted(set(data.table[category]))

    def cells(rows: pd.DataFrame) -> torch.Tensor:
        codes = pd.Categorical(rows[category], levels).codes
        encoded = codes if embeds else np.eye(len(levels))[codes]
        return torch.tensor(np.column_stack([rows[data.numbers], encoded]), dtype=torch.float32)

    torch.manual_seed(0)
    inputs, width = cells(table), max(8, data.trees // 4)
    first = Inputs(inputs, embeds)
    entry = nn.Linear(first(inputs).shape[1], width)
    model = nn.Sequential(first, entry, *layers(width), nn.Linear(width, 1))
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.02), torch.tensor(data.labels * 1.0)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs)[:, 0], labels).backward()
        optimizer.step()
    model.eval()
    keys = {"target": {"class": 1}, "feature": {category: {"levels": levels}}}
    return Deployed(model, table, keys, lambda rows: model(cells(rows))[:, 0].detach().numpy() > 0)


def binning(data: Data) -> Any:
    return BinningProcess(list(data.table), categorical_variables=data.text, max_n_prebins=10)


def scorecard(data: Data) -> Deployed:
    """Its target is in points."""
    scaling = {"pdo": 20, "odds": 1, "scorecard_points": 600}
    model = Scorecard(binning(data), LogisticRegression(), "pdo_odds", scaling, True, True, True)
    model.fit(data.table, data.labels)
    least = float(np.quantile(model.score(data.table), 0.6).round())
    keys = {"target": {"output": "points", "at_least": least}}
    return Deployed(model, data.table, keys, lambda rows: model.score(rows) >= least)


def feature_engine_scorecard(data: Data, n_raw: int = 0) -> Deployed:
    """Flags and small counts stay as they are, and so do the first `n_raw` amounts."""
    amounts = [name for name in data.numbers if data.table[name].nunique() > 12][n_raw:]
    bins = EqualFrequencyDiscretiser(q=5, variables=amounts, return_object=True)
    rare = RareLabelEncoder(0.03, n_categories=2, variables=data.text)
    return data.classifier(bins, rare, WoEEncoder(fill_value=0.5), LogisticRegression())


def k_bins_scorecard(data: Data) -> Deployed:
    bins = preprocessing.KBinsDiscretizer(5, encode="ordinal"), data.numbers
    steps = make_column_transformer(bins, remainder="passthrough", verbose_feature_names_out=False)
    encoder = category_encoders.WOEEncoder(cols=list(data.table))
    return data.classifier(steps.set_output(transform="pandas"), encoder, LogisticRegression())


def explainable_boosting(data: Data) -> Deployed:
    sizes = {"max_rounds": 5 * data.trees, "max_bins": 10 * data.trees, "outer_bags": 2}
    smoothing = {"smoothing_rounds": data.trees, "interaction_smoothing_rounds": data.trees}
    return data.classifier(
        ExplainableBoostingClassifier(interactions=5, n_jobs=1, **sizes, **smoothing)
    )


def formula(data: Data) -> Deployed:
    first, second, *others = data.numbers[:6]
    terms = [f"np.log1p({first})", f"{second} + I({second} ** 2)", *others, *data.text]
    model = logit(f"label ~ {' + '.join(terms)}", data.table.assign(label=data.labels)).fit(disp=0)
    keys = {"target": {"at_least": 0.5}}
    return Deployed(model, data.table, keys, lambda rows: np.asarray(model.predict(rows)) >= 0.5)


def _with_ratios(rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    first, second, third = (rows[name] for name in names)
    return rows.assign(ratio=first / (second + 1), other_ratio=third / (first + 1))


def ratios(data: Data) -> Any:
    step = preprocessing.FunctionTransformer(_with_ratios, kw_args={"names": data.numbers[:3]})
    return make_pipeline(step, data.one_hot(), data.xgboost())


def logistic(data: Data, *steps: Any) -> Any:
    return make_pipeline(data.scaled(*steps), LogisticRegression())


def boosted(data: Data) -> Any:
    return make_pipeline(data.one_hot(), data.lightgbm())


def members(data: Data, *others: Any) -> list[tuple[str, Any]]:
    models = logistic(data), *(make_pipeline(data.one_hot(), other) for other in others)
    return [(f"model{at}", model) for at, model in enumerate(models)]


def catboost(data: Data) -> Deployed:
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    return data.classifier(CatBoostClassifier(data.trees, depth=4, cat_features=data.text, **quiet))


def amounts(data: Data, **options: Any) -> Any:
    return make_pipeline(data.one_hot(), data.lightgbm(LGBMRegressor, **options))


# Each of these should get proofs.
PROVABLE: dict[str, Callable[[Data], Deployed]] = {
    "SMOTE + XGBoost": smote,
    "LightGBM with categories, empty cells and monotone constraints": lightgbm_with_categories,
    "A searched forest": searched_forest,
    "scikit-learn's TargetEncoder + LightGBM": target_encoder,
    "get_dummies + XGBoost": dummies,
    "XGBoost with categories": xgboost_with_categories,
    "Tweedie LightGBM": lambda data: data.regressor(amounts(data, objective="tweedie")),
    "ReLU with dropout": partial(module, layers=lambda _: [nn.ReLU(), nn.Dropout(0.2)]),
    "ReLU with BatchNorm": partial(module, layers=lambda n: [nn.BatchNorm1d(n), nn.ReLU()]),
    "ReLU with a residual block": partial(module, layers=lambda n: [nn.ReLU(), Residual(n)]),
    "ReLU with an embedding": partial(module, layers=lambda _: [nn.ReLU()], embeds=True),
    "optbinning's Scorecard": scorecard,
    "BinningProcess + logistic": lambda data: data.classifier(binning(data), LogisticRegression()),
    "feature-engine's scorecard": feature_engine_scorecard,
    "KBinsDiscretizer + WOEEncoder + logistic": k_bins_scorecard,
    "Explainable boosting with pairs": explainable_boosting,
    "A tuned threshold": lambda data: data.classifier(
        TunedThresholdClassifierCV(boosted(data), cv=2)
    ),
    "category_encoders' TargetEncoder + XGBoost": lambda data: data.classifier(
        category_encoders.TargetEncoder(), data.xgboost()
    ),
    "LightGBM under a log target": lambda data: data.regressor(
        TransformedTargetRegressor(amounts(data), func=np.log1p, inverse_func=np.expm1)
    ),
}
# Each of these should get answers.
OTHERS: dict[str, Callable[[Data], Deployed]] = {
    "log1p + logistic": lambda data: data.classifier(
        logistic(data, preprocessing.FunctionTransformer(np.log1p))
    ),
    "PowerTransformer + logistic": lambda data: data.classifier(
        logistic(data, preprocessing.PowerTransformer())
    ),
    "A statsmodels formula": formula,
    "Ratios + XGBoost": lambda data: data.classifier(ratios(data)),
    "Ratios + XGBoost, calibrated": lambda data: data.classifier(
        CalibratedClassifierCV(ratios(data), cv=3)
    ),
    "Isotonic calibration over three folds": lambda data: data.classifier(
        CalibratedClassifierCV(boosted(data), method="isotonic", cv=3)
    ),
    "CatBoost with cat_features": catboost,
    "A soft vote of logistic and two boosters": lambda data: data.classifier(
        ensemble.VotingClassifier(members(data, data.xgboost(), data.lightgbm()), voting="soft")
    ),
    "A soft vote of logistic, a forest and naive Bayes": lambda data: data.classifier(
        ensemble.VotingClassifier(members(data, data.forest(), GaussianNB()), voting="soft")
    ),
    "A stack": lambda data: data.classifier(
        ensemble.StackingClassifier(members(data, data.forest(), data.xgboost()), cv=2)
    ),
    "A blend of ridge and LightGBM": lambda data: data.regressor(
        ensemble.VotingRegressor(
            [("ridge", make_pipeline(data.scaled(), Ridge())), ("lightgbm", amounts(data))]
        )
    ),
    "GELU": partial(module, layers=lambda _: [nn.GELU()]),
    "LayerNorm + SiLU": partial(module, layers=lambda n: [nn.LayerNorm(n), nn.SiLU()]),
}
MODELS = PROVABLE | OTHERS
