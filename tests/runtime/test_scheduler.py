import asyncio
import threading
from types import SimpleNamespace

import pytest

from comeagain.engine.errors import Overloaded
from comeagain.runtime import scheduler
from comeagain.runtime.scheduler import Scheduler

pytestmark = pytest.mark.anyio


class Worker:
    """Each job takes one second of a clock of its own. The job "hold" lasts until it is let go."""

    def __init__(self):
        self.passes, self.now = [], 0.0
        self.holding, self.let_go = threading.Event(), threading.Event()

    def __call__(self, job):
        if job == "hold":
            self.holding.set()
            return self.let_go.wait(30)
        return self.read([job])[0]

    def read(self, jobs):
        self.passes.append(jobs)
        self.now += len(jobs)
        if "bad" in jobs:
            raise ValueError("bad")
        return [job.upper() for job in jobs]


@pytest.fixture
def line(monkeypatch):
    worker = Worker()
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: worker.now))
    queue = Scheduler(lambda: worker)

    async def hold(*jobs):
        """Tasks for these `run` arguments, all of which wait behind a job that is running."""
        tasks = [asyncio.create_task(queue.run("hold"))]
        await asyncio.to_thread(worker.holding.wait)
        tasks += [asyncio.create_task(queue.run(*job)) for job in jobs]
        await asyncio.sleep(0.01)
        return tasks[1:]

    async def finish(tasks):
        worker.let_go.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return SimpleNamespace(run=queue.run, hold=hold, finish=finish, worker=worker, queue=queue)


async def test_a_burst_from_one_owner_does_not_hold_up_another(line):
    await line.finish(await line.hold(*[(f"a{n}", "ann") for n in range(4)], ("b0", "bob"), ("b1", "bob")))
    assert [job for [job] in line.worker.passes] == ["a0", "b0", "a1", "b1", "a2", "a3"]


async def test_a_begun_check_goes_first_and_an_owners_jobs_go_by_deadline(line):
    await line.finish(await line.hold(("late", "ann", 90), ("soon", "ann", 50), ("begun", "bob", 99, True)))
    assert line.worker.passes == [["begun"], ["soon"], ["late"]]


async def test_a_bad_job_fails_alone(line):
    first, failure, last = await line.finish(await line.hold(*[(job, job, 99) for job in ("a", "bad", "b")]))
    assert (first, type(failure), last) == ("A", ValueError, "B")


async def test_what_cannot_be_done_in_time_is_refused_before_any_of_it_runs(line):
    for _ in range(3):
        await line.run("warm", "", 10)
    *burst, other = await line.hold(*[("a", "ann", 10)] * 20, ("b", "bob", 10))
    refused = [task.done() for task in burst]
    assert refused == [False] * 7 + [True] * 13
    results = await line.finish([*burst, other])
    assert results[:7] == ["A"] * 7 and results[-1] == "B"
    assert all(isinstance(each, Overloaded) for each in results[7:-1])


async def test_a_first_burst_is_cut_short_once_the_pace_is_known(line):
    results = await line.finish(await line.hold(*[("a", "ann", 10)] * 30))
    assert results.count("A") == line.worker.now == 10
    assert line.queue.outcomes == {"done": 11, "failed": 0, "refused": 20}


async def test_a_full_line_refuses_the_owner_who_fills_it(line, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_WAITING", 3)
    first, second, third, other = await line.finish(await line.hold(*[("a", "ann")] * 3, ("b", "bob")))
    assert (first, second, type(third), other) == ("A", "A", Overloaded, "B")


async def test_a_job_that_nobody_waits_for_is_not_run(line):
    gone, kept = await line.hold(("gone",), ("kept",))
    gone.cancel()
    await line.finish([gone, kept])
    assert line.worker.passes == [["kept"]]


async def test_waiting_jobs_share_a_batch_and_outlive_failures_and_clients_who_leave():
    worker = Worker()
    queue = Scheduler(lambda: worker.read, batch=3)
    with pytest.raises(ValueError, match="bad"):
        await queue.run("bad")
    leaving, *staying = (asyncio.create_task(queue.run(job)) for job in ("a", None, "b", "c"))
    await asyncio.sleep(0)
    leaving.cancel()
    assert await asyncio.gather(*staying) == [None, "B", "C"]
    assert worker.passes == [["bad"], ["a", "b"], ["c"]]


async def test_a_job_with_no_deadline_is_not_put_off_by_later_ones_that_have_one(line):
    await line.finish(await line.hold(("load", "ann"), *[(f"a{n}", "ann", 100) for n in range(3)]))
    assert line.worker.passes[0] == ["load"]


async def test_a_pass_that_runs_far_beyond_its_deadline_is_stuck(monkeypatch):
    worker = Worker()
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: worker.now))
    queue = Scheduler(lambda: worker)
    held = asyncio.create_task(queue.run("hold", seconds=10))
    await asyncio.to_thread(worker.holding.wait)
    worker.now, before = scheduler.STUCK_SECONDS + 11, queue.is_stuck
    during = queue.is_stuck
    worker.let_go.set()
    await held
    assert (before, during, queue.is_stuck) == (False, True, False)
