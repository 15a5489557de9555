"""Tables 1 and 2: the paper's model against the baselines, and against its own parts."""

from torch import Tensor

from normalworld.evaluation.bench import Bench
from normalworld.evaluation.evaluate import Evaluation
from normalworld.evaluation.metrics import Ranking
from normalworld.evaluation.patch_knn import MEMORY_PICTURES
from normalworld.evaluation.resnet import RESNET, SPREAD_FLOOR
from normalworld.evaluation.study import Row, Study, auroc_columns, aurocs

_WITHOUT_HYPERGRAPH = ("cls", "patch", "rel", "hist")
_VARIANTS = {
    "Ours w/o hypergraph": _WITHOUT_HYPERGRAPH,
    "Manifold only": ("cls",),
    "Patch-grid only": ("patch",),
    "Graph relation matrix only": ("rel",),
    "Relation histogram only": ("hist",),
    "Hyperedge node only": ("hyper",),
    "Hyperedge relation only": ("hrel",),
    "Full hypergraph model": None,
}


def _rank_with(bench: Bench, names: tuple[str, ...] | None) -> Ranking:
    return bench.rank(bench.world.quotient(names)(bench.energies))


def baselines(bench: Bench, resnet: Tensor, knn: Tensor, result: Evaluation) -> Study:
    rankings = {
        "ResNet50 global feature": bench.rank(resnet),
        "DINOv2 CLS feature": _rank_with(bench, ("cls",)),
        "DINOv2 patch-kNN": bench.rank(knn),
        "Ours w/o hypergraph": _rank_with(bench, _WITHOUT_HYPERGRAPH),
        "Ours + hypergraph": bench.rank(bench.scores),
        f"normalworld, preset {result.preset}": result,
    }
    overall, *by_kind = auroc_columns(bench.kinds)
    return Study(
        1,
        "Baselines",
        "Method",
        [overall, "All AUPRC", *by_kind],
        [Row(name, [r.auroc, r.auprc, *r.auroc_by_defect.values()]) for name, r in rankings.items()],
        f"ResNet50 is the pooled feature of {RESNET} on the same pixels, scored by its mean squared z-score, "
        f"with {SPREAD_FLOOR:.0%} of the mean spread added to each channel's. CLS is the class-token energy, "
        "which has the same figures in the paper. Patch-kNN is the largest distance from a patch to its "
        f"nearest among all patches of up to {MEMORY_PICTURES} training pictures (tokens of unit length). "
        "“Ours” is the paper's model; without the hypergraph it has the energies "
        f"{', '.join(_WITHOUT_HYPERGRAPH)}. The last row is the result at the top of this page.",
    )


def ablation(bench: Bench) -> Study:
    return Study(
        2,
        "Component ablation",
        "Variant",
        auroc_columns(bench.kinds),
        [Row(variant, aurocs(_rank_with(bench, names))) for variant, names in _VARIANTS.items()],
        "Each variant is the quotient of its energies, with equal weights. “Manifold” is the class token.",
    )
