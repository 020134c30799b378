"""Real workers, driven step by step without Ray."""

import json
import sys
from dataclasses import replace

from agents.steps import run_step


def all_steps(job, python=sys.executable):
    built = run_step("build", job, python, 120)
    assert not built.error, built.log + built.error
    job = replace(job, engine=built.facts["engine"])
    later = [run_step(step, job, python, 120) for step in ("check", "time")]
    assert [(each.error, each.case_errors) for each in later] == [(None, {})] * 2, later[0].log
    return built, *later


def worst_error(checked):
    return max(e["rel_error"] for case in checked.cases.values() for e in case["outputs"].values())


def settings_of(built):
    return json.loads(built.log.split("built with")[1].splitlines()[0])
