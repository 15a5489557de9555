"""The figures that "Hypergraph Normal World Models for Logical Visual Anomaly Detection" gives.

They are quoted beside the measured ones, and nothing is computed from them.
"""

from collections.abc import Mapping

from normalworld.evaluation.dataset import GOOD, Dataset

# By table and row, in the order of the table's columns.
Published = Mapping[int, Mapping[str, tuple[float, ...]]]

_BREAKFAST_BOX: Published = {
    1: {
        "ResNet50 global feature": (0.6554, 0.7776, 0.7049, 0.6098),
        "DINOv2 CLS feature": (0.7635, 0.8676, 0.8616, 0.6730),
        "DINOv2 patch-kNN": (0.8546, 0.9253, 0.8434, 0.8650),
        "Ours w/o hypergraph": (0.8022, 0.8914, 0.9013, 0.7108),
        "Ours + hypergraph": (0.8201, 0.9043, 0.9279, 0.7207),
    },
    2: {
        "Ours w/o hypergraph": (0.8022, 0.9013, 0.7108),
        "Manifold only": (0.7635, 0.8616, 0.6730),
        "Patch-grid only": (0.7737, 0.8486, 0.7046),
        "Graph relation matrix only": (0.7538, 0.8428, 0.6717),
        "Relation histogram only": (0.7344, 0.8434, 0.6340),
        "Hyperedge node only": (0.8012, 0.9063, 0.7042),
        "Hyperedge relation only": (0.7714, 0.8599, 0.6899),
        "Full hypergraph model": (0.8201, 0.9279, 0.7207),
    },
    3: {
        "1": (0.7333, 0.8597, 0.6167),
        "2": (0.7346, 0.8473, 0.6307),
        "4": (0.7852, 0.8831, 0.6949),
        "8": (0.7902, 0.9078, 0.6817),
        "16": (0.8093, 0.9194, 0.7078),
        "351": (0.8201, 0.9279, 0.7207),
    },
    4: {
        "good": (102, 0.6667, 0.9439, 0.0935),
        "logical_anomalies": (83, 33.2278, 130.9761, 14.3765),
        "structural_anomalies": (90, 3.1861, 4.5737, 0.4821),
    },
    5: {
        "Block relation permutation": (0.6667, 83.8011, 83.1344, 1.0000),
    },
    6: {
        "Fixed hypergraph": (0.8157, 0.9244, 0.7154),
        "Random hypergraph, mean over 5 seeds": (0.7981, 0.9022, 0.7021),
    },
    7: {
        "good": (102, 3.9148, 0.1613, 0.6667),
        "logical_anomalies": (83, 46.2437, 0.2416, 33.2278),
        "structural_anomalies": (90, 8.9302, 0.1888, 3.1861),
    },
    8: {
        "Local texture noise": (0.6667, 0.8279, 0.1612, 0.9902),
        "Relation permutation": (0.6667, 83.8011, 83.1344, 1.0000),
    },
    9: {
        "All samples": (688, 0.4968, 0.6098),
        "good": (102, 0.2972, 0.2773),
        "logical_anomalies": (83, 0.8673, 0.8520),
        "structural_anomalies": (90, 0.1127, 0.4688),
    },
}


def published_for(dataset: Dataset) -> Published:
    """The paper's tables if this is the set that they were measured on, and otherwise none."""
    labels = {GOOD, "logical_anomalies", "structural_anomalies"}
    return _BREAKFAST_BOX if dataset.name == "breakfast_box" and set(dataset.labels) == labels else {}
