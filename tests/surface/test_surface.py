"""What has been published stays. `public.txt` may gain lines, and may never lose one."""

from pathlib import Path

from tests.surface.listing import listing

PINNED = Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()


def test_nothing_public_has_gone_moved_or_become_required():
    assert sorted(set(PINNED) - set(listing())) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(set(listing()) - set(PINNED)) == [], "If these are meant for good, add them to public.txt."
