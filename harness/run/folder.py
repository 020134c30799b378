"""Export a run as a folder for a host without Ray or a network, and read it when it returns."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter

import agents
import inventory
from agents.cache import Cache
from agents.launch import worker_sources
from agents.offline import HOST_FILE, JOBS_FILE, RESULTS, ExportedGroup, GroupResult, read_result
from agents.sequence import Findings
from agents.worker.contract import Status
from harness.campaign.campaign import Campaign
from harness.campaign.fields import check_tags
from harness.campaign.text import require_file
from harness.planning.jobs import plan_jobs, timed_together
from harness.planning.resolve import resolve_models
from harness.run.arrived import ANY_HOST_FORMAT, Arrived, read_hosts
from harness.run.carried import exported_group
from harness.run.job_run import JobRun, RowContext, prepare_jobs, split_settled
from harness.run.joint_run import JointRuns
from harness.run.prepare import Preparer
from harness.run.recorder import RunRecorder
from harness.run.rows import write_rows
from inventory.devices import Host
from results.errors import InputError
from results.schema import Row
from results.store import Store, open_anywhere, records
from results.store.merged import merge_store, note_merged
from results.store.store import BaseStore

log = logging.getLogger("trtfleet")

FORMAT = 1
_STORE, _CODE = "store", "code"
_RUNNER = '''\
"""Run this with the Python that has TensorRT. Add --help for more."""
import os
import sys

if sys.version_info < (3, 8):
    sys.exit("Error: this needs Python 3.8 or later. `trtfleet import` reads trtexec's logs")
folder = os.path.dirname(os.path.abspath(__file__))
sys.path[0] = os.path.join(folder, "code")

from pathlib import Path

from {entry} import main

sys.exit(main(Path(folder)))
'''


def read_host(path: Path) -> Host:
    path = path / HOST_FILE if path.is_dir() else path
    require_file(path, "description of a host")
    try:
        host = TypeAdapter(Host).validate_python(json.loads(path.read_bytes()))
    except ValueError:
        raise InputError(
            f"{path} does not describe a host. Use the {HOST_FILE} that `python3 run.py` writes "
            "in a folder from `trtfleet export --out FOLDER`"
        ) from None
    for device in host.devices:
        check_tags(device.tags)
    for problem in host.problems:
        log.warning("%s: %s", host.name, problem)
    return host


def export_probe(out: Path) -> None:
    """Write a folder with no jobs, which describes the host that runs it."""
    with new_folder(out):
        pass


def export_run(
    campaign: Campaign, host: Host, out: Path, announce: Callable[[str], None]
) -> list[Row]:
    """Write the folder, unless the plan leaves nothing to run, and return the planned rows."""
    models, cache = resolve_models(campaign), Cache()
    jobs = [replace(job, places=job.places[:1]) for job in plan_jobs(campaign, models, [host])]
    settled, runnable = split_settled(jobs)
    if not runnable:
        return [job.columns(measurement) for job in jobs for measurement in job.measurements]
    with contextlib.ExitStack() as stack:
        stack.callback(cache.unpin)
        folder = stack.enter_context(new_folder(out))
        preparer = stack.enter_context(contextlib.closing(Preparer(cache, announce)))
        recorder = RunRecorder(Store.create(folder / _STORE), campaign, preparer)
        recorder.begin(jobs)
        recorder.record(settled)
        work = prepare_jobs(runnable, preparer, recorder.record)
        for digest in {bundle.digest for files in work.values() for bundle in files.bundles()}:
            shutil.copytree(cache.bundles / digest, folder / "cache" / "bundles" / digest)
        by_device = sorted(timed_together(work), key=lambda group: group[0].places[0].device.id)
        groups = [_exported([JobRun(j, work[j], j.places[0]) for j in jobs]) for jobs in by_device]
        plan = {"format": FORMAT, "run_id": recorder.run_id, "host": asdict(host), "teams": groups}
        (folder / JOBS_FILE).write_text(json.dumps(plan))
        rows = records(recorder.store.measurements())
    waiting = {"status": Status.PLANNED, "reason": None, "fault": None}
    return [row if row["attempt"] else row | waiting for row in rows]


def _exported(group: list[JobRun]) -> ExportedGroup:
    # The planned rows travel in the folder's store.
    contexts = TypeAdapter(RowContext)
    bases = [contexts.dump_python(run.context([]), exclude={"planned"}) for run in group]
    return exported_group(group, bases)


@contextlib.contextmanager
def new_folder(
    out: Path, entry: str = "agents.offline", modules: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield a folder that holds the runner's code. It appears at `out` whole or not at all.

    Its run.py calls the `main` of `entry`. `modules` travel beside `agents` and `inventory`.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one with --out")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as name:
        folder, sources = Path(name), {"pynvml.py": worker_sources()["pynvml.py"]}
        for package in (Path(agents.__path__[0]), Path(inventory.__path__[0])):
            sources |= {str(p.relative_to(package.parent)): p for p in package.rglob("*.py")}
        for module in modules:
            found = importlib.util.find_spec(module)
            assert found and found.origin
            sources[f"{module.replace('.', '/')}.py"] = Path(found.origin)
        for relative, path in sources.items():
            (folder / _CODE / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / _CODE / relative)
        for subfolder in [path for path in (folder / _CODE).rglob("*") if path.is_dir()]:
            (subfolder / "__init__.py").touch()  # Or an installed package of its name would win.
        yield folder
        (folder / "run.py").write_text(_RUNNER.format(entry=entry))
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "run.py"):
            path.rename(out / path.name)


@dataclass(frozen=True)
class Returned:
    """An exported folder that has come back with findings, of which `add_to` makes rows."""

    path: Path
    run_id: str
    planned: Store
    finished: list[tuple[RowContext, Findings]]

    @property
    def name(self) -> str:
        return str(self.path)

    def add_to(self, target: BaseStore) -> int:
        with tempfile.TemporaryDirectory() as folder:
            judged = Store.create(Path(folder))
            write_rows(judged, self.run_id, self.finished)
            return target.merge(self.planned) + target.merge(judged)


def is_folder(path: Path) -> bool:
    return (path / JOBS_FILE).is_file()


def read_runs(path: Path) -> Sequence[Returned | Arrived]:
    """Return the run of a folder for one host, or each host's run of a folder for any."""
    try:
        version = int(json.loads((path / JOBS_FILE).read_text())["format"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or incomplete. Copy it again") from None
    if version > ANY_HOST_FORMAT:
        raise InputError(f"a newer trtfleet exported {path}. Merge it with that one")
    return read_hosts(path) if version == ANY_HOST_FORMAT else [read_folder(path)]


def read_folder(path: Path) -> Returned:
    store = Store.open(path / _STORE)
    planned = {row["series_id"]: row for row in store.tables["plans"].read().to_pylist()}
    try:
        plan = json.loads((path / JOBS_FILE).read_text())
        results = [(group, read_result(path, group)) for group in plan["teams"]]
        finished = [
            job for group, result in results if result for job in _finished(group, result, planned)
        ]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or incomplete. Copy it again") from None
    if lacking := sum(result is None for _, result in results):
        log.warning(
            "%d of %d jobs have no readable result in %s, and show as failed. Run `python3 run.py` "
            "on %s, and merge again",
            *(lacking, len(results), path / RESULTS, plan["host"]["name"]),
        )
    return Returned(path, plan["run_id"], store, finished)


def _finished(
    group: ExportedGroup, result: GroupResult, planned: dict[str, Row]
) -> Iterator[tuple[RowContext, Findings]]:
    finished_at = datetime.fromtimestamp(result.finished_at, UTC)
    attempt = {"attempt": result.attempt, "finished_at": finished_at}
    for job, context, found in zip(group["jobs"], group["bases"], result.findings, strict=True):
        rows = [planned[case["id"]] | attempt for case in job["cases"]]
        yield TypeAdapter(RowContext).validate_python(context | {"planned": rows}), found


def merge_into(store: str, sources: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Add stores and returned folders to a store. Yield each one's name and its new rows' count."""
    opened: list[BaseStore | Returned | Arrived] = []
    for name in sources:
        opened += read_runs(Path(name)) if is_folder(Path(name)) else [open_anywhere(name)]
    target = open_anywhere(store, create=True)
    hosts, added_to = list[Arrived](), set[str]()
    for source in opened:
        if isinstance(source, BaseStore):
            count, last_runs = merge_store(target, source)
            added_to.update(last_runs)
            yield str(source.storage), count
        elif isinstance(source, Arrived):
            hosts.append(source)
        else:
            count = source.add_to(target)
            added_to.update([source.run_id] if count else [])
            yield source.name, count
    if hosts:
        runs = JointRuns(target, [host.plans[0]["export_id"] for host in hosts])
        for host in sorted(hosts, key=lambda host: host.plans[0]["started_at"]):
            run_id, count = host.add_to(target, runs)
            added_to.update([run_id] if count else [])
            yield f"run {run_id} from {host.name}", count
    if added_to and isinstance(target, Store):
        note_merged(target, added_to)
