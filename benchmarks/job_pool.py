"""Worker processes that compile in parallel and run on the device one at a time."""

import contextlib
import fcntl
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from pathlib import Path


@contextlib.contextmanager
def lock_device(is_shared=False):
    """A job that compiles takes the shared lock, and so never runs beside one that is timed."""
    with open(Path(tempfile.gettempdir(), f"gsgd_benchmarks_{os.getuid()}.lock"), "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        yield


def send_result(job, sender):
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
    try:
        sender.send(job())
    except Exception:
        sender.send(traceback.format_exc())


def run_jobs(jobs, worker_count, timeout):
    """Yield each job with its result as it finishes, or with a string that says why it failed.

    Each job has a process of its own, so that it frees its device memory and can crash alone.
    """
    deadline, context = time.monotonic() + timeout, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(sorted({job.func.__module__ for job in jobs}))
    pending, running = list(jobs), {}
    while (pending or running) and time.monotonic() < deadline:
        while pending and len(running) < worker_count:
            job, (receiver, sender) = pending.pop(0), context.Pipe(duplex=False)
            with sender:
                process = context.Process(target=send_result, args=(job, sender), daemon=True)
                process.start()
            running[receiver] = job, process
        for receiver in multiprocessing.connection.wait(running, deadline - time.monotonic()):
            job, process = running.pop(receiver)
            with receiver:
                try:
                    result = receiver.recv()
                except EOFError:
                    process.join()
                    result = f"The process ended with exit code {process.exitcode}."
            yield job, result
    for job, process in running.values():
        process.kill()
        pending.append(job)
    for job in pending:
        yield job, f"The timeout of {timeout:.0f} s expired."
