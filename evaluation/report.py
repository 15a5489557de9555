"""All studies of the paper on one data set, in one HTML file that needs nothing else."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import jinja2
from torch import nn

from normalworld.errors import SettingsError
from normalworld.evaluation.bench import RECIPE, Bench
from normalworld.evaluation.comparison import ablation, baselines
from normalworld.evaluation.correlation import correlation
from normalworld.evaluation.dataset import Dataset
from normalworld.evaluation.evaluate import Evaluation
from normalworld.evaluation.few_shot import few_shot
from normalworld.evaluation.hyperedges import attribution, random_control
from normalworld.evaluation.interventions import interventions
from normalworld.evaluation.patch_knn import MEMORY_PICTURES, patch_knn_scores
from normalworld.evaluation.published import published_for
from normalworld.evaluation.resnet import load_resnet, resnet_scores
from normalworld.evaluation.separation import separation
from normalworld.evaluation.study import Cell, Study
from normalworld.model import paper
from normalworld.model.crossfit import LEAST_PICTURES
from normalworld.model.engine import Engine
from normalworld.model.hypergraph import HYPEREDGES
from normalworld.model.presets import PRESETS
from normalworld.model.term import FOLDS
from normalworld.progress import Progress, silent


def check_report(path: Path) -> None:
    """Raise at once if the report could not be finished. An earlier report at `path` is left as it is."""
    if find_spec("transformers") is None:
        raise SettingsError(
            "the report's ResNet-50 baseline needs transformers, which is in the extra `studies`: "
            "run `pip install '.[studies]'` in normalworld's folder"
        )
    with _writing(path):
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()


def write_report(
    engine: Engine, dataset: Dataset, result: Evaluation, path: Path, progress: Progress = silent
) -> None:
    """`result` heads the report. The studies use the preset `paper`, whichever preset `result` is of."""
    check_report(path)
    resnet = load_resnet(engine.settings.weights)
    bench = Bench.read(engine, dataset, progress)
    page = _template().render(
        result=result,
        studies=run_studies(bench, resnet, result, progress),
        published=published_for(dataset),
        bench=bench,
        device=engine.name,
        preset=PRESETS[RECIPE.preset],
        paper=paper,
        hyperedges=len(HYPEREDGES),
        folds=FOLDS,
        least_pictures=LEAST_PICTURES,
    )
    with _writing(path):
        path.write_text(page, encoding="utf-8")


def run_studies(bench: Bench, resnet: nn.Module, result: Evaluation, progress: Progress) -> list[Study]:
    memory = bench.train.spread(MEMORY_PICTURES)
    knn = patch_knn_scores(memory, bench.test, progress)
    studies = [
        baselines(bench, resnet_scores(resnet, bench.train.pixels, bench.test.pixels, progress), knn, result),
        ablation(bench),
        few_shot(bench, progress),
        separation(bench),
        *interventions(bench),
        random_control(bench, progress),
        attribution(bench),
        correlation(bench, memory, knn, progress),
    ]
    return sorted(studies, key=lambda study: study.number)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(f"the report cannot be written to {path}: {error.strerror}") from None


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": _cell, "base64": lambda data: base64.b64encode(data).decode()}
    return environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))


def _cell(value: Cell) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3e}"
    return "n/a" if value is None else str(value)
