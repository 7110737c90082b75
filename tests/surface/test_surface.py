"""What has been released stays. `public.txt` pins today's surface."""

from pathlib import Path

from tests.surface.listing import listing


def pinned(name):
    return set(Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines())


def test_nothing_public_has_gone_moved_or_become_required():
    assert sorted(pinned("public.txt") - set(listing())) == []


def test_nothing_has_become_public_unnoticed():
    unnoticed = sorted(set(listing()) - pinned("public.txt"))
    assert unnoticed == [], "If these are meant for good, add them to public.txt."
