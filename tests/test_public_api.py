from tests import public_api


def test_the_public_names_and_signatures_are_those_that_are_listed():
    stored, current = set(public_api.STORED.read_text().splitlines()), set(public_api.current())
    assert not stored - current, "users' programs rely on these"
    assert not current - stored, "if these are to be public, run `python -m tests.public_api`"
