"""Programs written against any release keep working. Each listing here was written by `listing.py`."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

from surface.listing import read_listing, surface

import gemmsmith

LISTINGS = sorted(Path(__file__).parent.glob("*.txt"))


def only_in(one, other):
    return [(label, item) for label, items in one.items() for item in items if item not in other.get(label, ())]


def is_required(label, item):
    return item.endswith("!") or (label.endswith("()") and "=" not in item and "*" not in item)


@pytest.mark.parametrize("path", LISTINGS, ids=lambda path: path.stem)
def test_nothing_is_removed_moved_or_given_another_default(path):
    then, now = read_listing(path), surface()
    assert only_in(then, now) == []
    assert [(label, item) for label, item in only_in(now, then) if label in then and is_required(label, item)] == []


def test_nothing_becomes_public_unlisted():
    assert only_in(surface(), read_listing(Path(__file__).with_name(f"{gemmsmith.__version__}.txt"))) == []
