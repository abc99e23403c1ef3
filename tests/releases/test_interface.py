"""A program written against a release keeps working. Each pin was printed once, by that release."""

import json
from pathlib import Path

import pytest

import metalocus as ml
from tests.releases import interface

PINS = sorted(Path(__file__).parents[1].glob("fixtures/interface-*.json"))


@pytest.fixture(scope="module", params=PINS, ids=lambda path: path.stem)
def pin(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def cache(model):
    return interface.labelled_cache(model)


def assert_calls_still_work(then, now, name):
    """The released parameters keep their places and defaults, and each new one is optional."""
    positional = [parameter for parameter in then if parameter[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional, name
    assert [parameter for parameter in then if parameter not in now] == [], name
    assert all(parameter[2] != "required" for parameter in now if parameter not in then), name


def test_the_check_notices_a_break():
    then = interface.parameters(lambda a, b=1, *, c=2: None)
    assert_calls_still_work(then, interface.parameters(lambda a, b=1, d=0, *, e=0, c=2: None), "grown")
    for broken in (lambda a, d=0, b=1, *, c=2: 0, lambda a, b=1, *, c=3: 0, lambda a, b=1, *, c=2, e: 0):
        with pytest.raises(AssertionError):
            assert_calls_still_work(then, interface.parameters(broken), "broken")


def test_names_and_signatures_stand(pin):
    assert set(pin["names"]) <= set(ml.__all__)
    now = interface.functions()
    for name, then in pin["functions"].items():
        assert_calls_still_work(then, now[name], name)


def test_commands_and_flags_stand(pin):
    now = interface.commands()
    for name, flags in pin["commands"].items():
        assert flags.items() <= now[name].items()


def test_attributes_methods_and_columns_stand(pin, model, cache):
    now = interface.objects(model, cache)
    for owner, members in pin["objects"].items():
        for name, then in members.items():
            member = now[owner][name]
            assert set(then.get("columns", [])) <= set(member.get("columns", [])), (owner, name)
            assert_calls_still_work(then.get("parameters", []), member.get("parameters", []), (owner, name))


def test_a_seed_draws_the_same_and_gives_the_same_numbers(pin, model, cache):
    now = interface.draws(model, cache)
    for name, then in pin["draws"].items():
        assert now[name] == (pytest.approx(then, abs=1e-4) if name in ("patched", "steered") else then), name
