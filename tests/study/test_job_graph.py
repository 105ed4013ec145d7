import random
import threading

import pytest
from etils import epath

from isoflop.errors import FailedError, Stopped, UserError
from isoflop.study.job_graph import Job, JobGraph
from isoflop.training.distributed import stopping


def graph_of(folder, needs, done, errors=None):
    def job(key):
        def run():
            if key in (errors or {}):
                raise errors[key]
            assert set(needs[key]) <= set(done)
            done.append(key)
            return "fine"

        return Job(key, f"job {key}", run, lambda: key in done, tuple(needs[key]))

    return JobGraph(epath.Path(folder), map(job, needs))


def run(graph, at_once=1):
    graph.run(graph.attempt, at_once, lambda: None)
    graph.require_finished()


@pytest.mark.parametrize("seed", range(5))
def test_each_job_runs_once_and_after_those_it_needs(tmp_path, seed):
    chance, keys, done = random.Random(seed), list(map(str, range(30))), []
    needs = {
        key: chance.sample(keys[:n], min(n, chance.randrange(3))) for n, key in enumerate(keys)
    }
    run(graph_of(tmp_path, needs, done), at_once=4)
    assert sorted(done) == sorted(keys)


def test_jobs_that_need_nothing_of_each_other_run_at_once(tmp_path):
    meeting, met = threading.Barrier(2, timeout=30), []
    jobs = [Job(k, k, lambda: str(met.append(meeting.wait())), lambda: False) for k in "ab"]
    graph = JobGraph(epath.Path(tmp_path), jobs)
    graph.run(graph.attempt, 2, lambda: None)
    assert sorted(met) == [0, 1]


def test_a_failure_holds_back_only_what_needs_it_and_is_tried_again(tmp_path):
    needs, done = {"a": "", "b": "a", "c": "b", "d": "", "e": "", "f": "d"}, []
    errors = {"a": KeyError("lost"), "e": UserError("No such split.")}
    with pytest.raises(FailedError) as failure:
        run(graph_of(tmp_path, needs, done, errors))
    assert done == ["d", "f"]
    assert str(failure.value).splitlines()[1:] == [
        f"  job a: KeyError: 'lost' (see {tmp_path}/jobs/a/failure.txt)",
        "  job b: not run, for want of job a",
        "  job c: not run, for want of job b",
        "  job e: No such split.",
    ]
    assert "Traceback" in (tmp_path / "jobs/a/failure.txt").read_text()
    run(graph_of(tmp_path, needs, done))
    assert done == list("dfabce")
    assert not list(tmp_path.rglob("failure.txt"))


def test_a_stop_is_no_failure_and_starts_nothing_more(tmp_path):
    done = []
    with stopping.on_sigterm(), pytest.raises(Stopped):
        run(graph_of(tmp_path, {"a": "", "b": "", "c": ""}, done, {"b": Stopped()}))
    assert done == ["a"]
    assert not list(tmp_path.rglob("failure.txt"))


def test_jobs_cannot_need_each_other(tmp_path):
    with pytest.raises(ValueError, match="job a is listed before"):
        graph_of(tmp_path, {"a": "b", "b": "a"}, [])
