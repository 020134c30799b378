"""Several models as the stages of one frame, and their places on a Jetson."""

import shlex

import pytest

from tests.support.purchases import on_jetson, paced, stock, timed, whole_module
from tests.support.purchases import short_simulations as short_simulations

CAMERAS = "--sources 8 --fps det=25 --fps cls=75"


@pytest.fixture
def ask(cli):
    return lambda line: cli("procure", *shlex.split(line), "--format", "json").rows


def jetson(det_dla_ms=40, **dla):
    cores = [(det_dla_ms, "det"), (2.5, "cls")]
    on_cores = [on_jetson(ms, f"dla{i}", model=m, **dla) for ms, m in cores for i in range(2)]
    return on_jetson(7, model="det"), on_jetson(2, model="cls"), *on_cores


@pytest.mark.parametrize(
    ("crops", "limit", "frame_ms"), [(90, 16, 16), (90, 15.9, None), (6, 16, 12), (0.1, 16, 10)]
)
def test_a_frame_ends_with_its_last_crop(ask, crops, limit, frame_ms):
    stock(timed(10, model="det"), timed(2, model="cls"))
    offer, _ = ask(f"--sources 1 --fps det=30 --fps cls={crops} --frame-p99 {limit}")
    assert offer["estimated_frame_p99_ms"] == frame_ms
    assert (offer["verdict"] == "cannot serve") == (frame_ms is None)


def test_the_crops_of_a_frame_share_a_batch(ask):
    stock(timed(10, model="det"), timed(2, model="cls"), timed(3, 4, model="cls"))
    _, offer = ask("--sources 1 --fps det=30 --fps cls=90 --frame-p99 14")
    assert (offer["batch"], offer["estimated_frame_p99_ms"]) == (4, 13)


def test_random_frames_stay_on_one_unit_too(ask):
    stock(timed(1, model="det", median_low_ms=None), timed(30, model="cls"))
    load = "--rate det=100 --rate cls=2 --p99 det=10"
    assert [offer["model_units"] for offer in ask(load)] == [1, 1]
    detector, classifier = ask(f"{load} --frame-p99 100")
    assert detector["units"] == classifier["model_units"] > 2
    assert detector["estimated_p99_ms"] < 10 < 31 <= detector["estimated_frame_p99_ms"]


@pytest.mark.parametrize(
    ("dla", "module", "units", "place", "said"),
    [
        ({}, [], 2, "dla0", "taken not to slow det"),
        ({}, whole_module(9.8, 40, model="det"), 3, "dla0", "det is taken to be 40% slower"),
        ({"fallback_layers": 2}, [], 4, "gpu0", "take turns"),
    ],
)
def test_a_stage_moves_to_the_dla_if_that_saves_boards(cli, ask, dla, module, units, place, said):
    stock(*jetson(**dla), *module)
    detector, classifier = ask(line := f"{CAMERAS} --frame-p99 39")
    assert (detector["units"], detector["placement"]) == (units, "gpu0")
    assert classifier["placement"] == place and said in classifier["caveats"]
    assert ("whole_module" in detector["to_measure"].split('"cls"')[0]) == (not module)
    assert f"Placement: det on gpu0, cls on {place}." in cli("procure", *line.split()).out


@pytest.mark.parametrize(("cores", "units"), [(1, 2), (2, 1)])
def test_each_core_that_a_module_has_takes_a_stage(ask, cores, units):
    stock(*(on_jetson(20, f"dla{i}", model=m, power_w=9) for m in "mn" for i in range(cores)))
    found = ask("--sources 2 --fps m=15 --fps n=15 --frame-p99 200")
    assert [offer["placement"] for offer in found] == ["dla0", f"dla{cores - 1}"]
    assert (found[0]["units"], found[0]["watts"]) == (units, 18)


@pytest.mark.parametrize(
    ("sources", "crops", "dla", "units", "place"),
    [
        (8, 2, {}, 4, "dla0+dla1"),  # One core would need 8 boards.
        (1, 4, {}, 1, "dla0+dla1"),  # One core could not serve it at all.
        (1, 2, {}, 1, "dla0"),
        (8, 2, {"fallback_layers": 1}, 8, "dla0"),
        (8, 2, {"memory_mb": 3000}, 8, "dla0"),  # Two engines would not fit.
    ],
)
def test_a_heavy_stage_takes_both_dla_cores(ask, sources, crops, dla, units, place):
    board = {"memory_gb": 7.4, "power_w": 5}
    cores = (on_jetson(10, f"dla{i}", model="cls", **board, **dla) for i in range(2))
    stock(on_jetson(2, model="det", **board), *cores)
    _, offer = ask(f"--sources {sources} --fps det=30 --fps cls={30 * crops} --frame-p99 60")
    assert (offer["units"], offer["placement"]) == (units, place)
    if sources == 1:
        assert (offer["estimated_frame_p99_ms"], offer["watts"]) == (22, 5 + 5 * place.count("dla"))


def heavy_stage(det="gpu0", **dla):
    cores = (on_jetson(10, f"dla{i}", model="cls", power_w=5, **dla) for i in range(2))
    stock(on_jetson(2, det, model="det", power_w=4), *cores)


def test_stages_that_take_turns_on_both_cores_draw_the_power_of_two(ask):
    heavy_stage("dla0")
    found = ask("--sources 1 --fps det=30 --fps cls=120 --frame-p99 60")
    assert [(offer["placement"], offer["watts"]) for offer in found] == [("dla0+dla1", 10)] * 2


def test_bare_rates_share_both_cores_too(ask):
    heavy_stage()
    _, offer = ask("--rate det=240 --rate cls=480 --p99 200")
    assert (offer["units"], offer["placement"]) == (4, "dla0+dla1")  # One core would need 8.


@pytest.mark.parametrize(("fps", "units"), [(50, 8), (70, 4)])
def test_a_paced_load_that_one_core_missed_bounds_each_of_two(ask, fps, units):
    heavy_stage(**paced(1, 500, fps))
    _, offer = ask("--sources 8 --fps det=30 --fps cls=60 --p99 60")
    assert (offer["units"], offer["placement"]) == (units, "dla0+dla1")


def test_the_rows_of_a_busy_module_serve_for_its_devices(ask):
    stock(*whole_module(7, 90, model="det"), *whole_module(2, 2.5, model="cls", shapes="y:1x4"))
    assert [o["placement"] for o in ask(f"{CAMERAS} --frame-p99 39")] == ["gpu0", "dla0"]


def test_a_stage_without_a_p99_is_measured_again(ask):
    stock(timed(10, model="det", p99_ms=None), timed(2, model="cls"))
    offer, _ = ask(f"{CAMERAS} --frame-p99 50")
    assert offer["verdict"] == "not judged" and "--seconds 2" in offer["to_measure"]
