"""Ray's workers import this as they start, so that a run's first call finds them ready."""

from ray.util import serialization_addons

import agents.tasks  # noqa: F401

# It would import Arrow and pydantic, for kinds of object that no task takes or returns.
serialization_addons.apply = lambda _: None
