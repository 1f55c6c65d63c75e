"""The benchmarks' worker processes, which must survive a job that fails."""

import math
import os
import time
from functools import partial

from benchmarks.job_pool import run_jobs


def test_an_exception_and_a_crash_end_only_their_own_jobs():
    jobs = [partial(math.sqrt, -1), partial(os._exit, 3), partial(math.sqrt, 4)]
    exception, crash, value = (result for _, result in run_jobs(jobs, 1, 600))
    assert ("ValueError" in exception, "exit code 3" in crash, value) == (True, True, 2)


def test_the_timeout_ends_running_and_pending_jobs():
    results = [result for _, result in run_jobs([partial(time.sleep, 600)] * 2, 1, 1)]
    assert results == ["The timeout of 1 s expired."] * 2
