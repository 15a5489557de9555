"""Why a score is high, in plain words."""

MEANINGS = {
    "exemplar": "a region differs from that region in the most similar good pictures",
    "memory": "a spot is unlike anything in the most similar good pictures",
    "area": "the loose parts cover an unusual area, by colour or thickness",
    "inventory": "the loose parts differ in number, shape or length",
    "cls": "the picture as a whole is unusual",
    "patch": "patches are unusual for their places",
    "rel": "pairs of patches are related unusually",
    "hist": "the mix of relations between patches is unusual",
    "hyper": "regions are unusual for their places",
    "hrel": "regions are related unusually",
}


def in_words(branch: str, region: str) -> str:
    """From a decision's `branch` and the name of its first region."""
    return f"{MEANINGS[branch]}, at {region if region[-1].isdigit() else f'the {region}'}"
