"""What programs may rely on changes only on purpose."""

from public_surface import PINNED, surface


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - found, "A program that uses one of these must keep working."
    assert not found - pinned, (
        "Make these private, or promise them: python tests/support/public_surface.py"
    )
