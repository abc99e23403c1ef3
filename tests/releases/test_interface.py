"""A program written against a release keeps working. Each pin was printed once, by that release."""

import json
from pathlib import Path

import pytest

import metalocus as ml
from tests.releases import interface

PINS = sorted(Path(__file__).parents[1].glob("fixtures/interface-*.json"))
# Defaults that were changed on purpose, as (function, parameter): (then, now).
# A test by rank needs 19 random directions to reach p = 0.05. The first ten are the ones that were drawn before.
NEW_DEFAULTS = {("steer_sweep", "n_random"): ("10", "19")}


@pytest.fixture(scope="module", params=PINS, ids=lambda path: path.stem)
def pin(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def cache(model):
    return interface.labelled_cache(model)


@pytest.fixture(scope="module")
def objects(model, cache):
    return interface.objects(model, cache)


@pytest.fixture(scope="module")
def draws(model, cache):
    return interface.draws(model, cache)


def with_released_defaults(function, parameters):
    def released(name, default):
        then, now = NEW_DEFAULTS.get((function, name), (default, default))
        return then if default == now else default

    return [[name, kind, released(name, default)] for name, kind, default in parameters]


def assert_calls_still_work(then, now, name):
    """The released parameters keep their places and defaults, and each new one is optional."""
    positional = [parameter for parameter in then if "POSITIONAL" in parameter[1]]
    assert now[: len(positional)] == positional, name
    assert [parameter for parameter in then if parameter not in now] == [], name
    added = [parameter for parameter in now if parameter not in then]
    assert all(default != "required" or kind.startswith("VAR_") for _, kind, default in added), name


def test_the_check_notices_a_break():
    then = interface.parameters(lambda a, b=1, *, c=2: None)
    assert_calls_still_work(then, interface.parameters(lambda a, b=1, d=0, *, e=0, c=2, **more: None), "grown")
    for broken in (lambda a, d=0, b=1, *, c=2: 0, lambda a, b=1, *, c=3: 0, lambda a, b=1, *, c=2, e: 0):
        with pytest.raises(AssertionError):
            assert_calls_still_work(then, interface.parameters(broken), "broken")


def test_names_and_signatures_stand(pin):
    assert set(pin["names"]) <= set(ml.__all__)
    now = interface.functions()
    for name, then in pin["functions"].items():
        assert_calls_still_work(then, with_released_defaults(name, now[name]), name)


def test_commands_and_flags_stand(pin):
    now = interface.commands()
    for name, flags in pin["commands"].items():
        assert flags.items() <= now[name].items()


def test_attributes_methods_and_columns_stand(pin, objects):
    for owner, members in pin["objects"].items():
        for name, then in members.items():
            assert name in objects[owner], (owner, name)
            member = objects[owner][name]
            assert set(then.get("columns", [])) <= set(member.get("columns", [])), (owner, name)
            assert_calls_still_work(then.get("parameters", []), member.get("parameters", []), (owner, name))


def test_a_seed_draws_the_same_and_gives_the_same_numbers(pin, draws):
    for name, then in pin["draws"].items():
        now = draws[name][: len(then)] if name == "steered by default" else draws[name]  # see NEW_DEFAULTS
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then[0], float) else then), name


def test_routes_and_reply_fields_stand(model, cache):
    now = interface.server(model, cache)
    for path in PINS:
        for request, then in json.loads(path.read_text()).get("server", {}).items():  # 98396f1 had no server
            assert now[request]["status"] == then["status"], request
            assert set(then["fields"]) <= set(now[request]["fields"]), request
