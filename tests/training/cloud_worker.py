"""Runs with checkpoints in the Cloud Storage emulator that `test_storage.py` has started."""

import os
import sys
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from orbax.checkpoint._src.path import gcs_utils

import gsgd_optax as gx
from tests.training.support import assert_close, assert_same_run, fit


def reject_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        assert host == "127.0.0.1", f"A client tried to reach {host}."


def check_checkpoints():
    files = fsspec.filesystem("gs", use_listings_cache=False)
    fit(epochs=2, checkpoint_dir="gs://bucket/run")
    assert_close(gx.load_params("gs://bucket/run"), fit(epochs=2).params, 0)

    files.pipe_file("bucket/run/fit_checkpoints/2/state/run.json", b"{}")
    assert_same_run(fit(epochs=3, checkpoint_dir=Path("gs://bucket/run")), fit(epochs=3))
    assert_close(gx.load_params("gs://bucket/run/"), fit(epochs=3).params, 0)
    names = {path.split("/")[3] for path in files.find("bucket/run/fit_checkpoints/")}
    assert names - {""} == {"2", "2.corrupt", "3", "owner"}, names

    with pytest.raises(OSError, match="cannot be written to checkpoint_dir gs://missing/run"):
        fit(epochs=1, checkpoint_dir="gs://missing/run")


if __name__ == "__main__":
    assert os.environ["TENSORSTORE_GCS_HTTP_URL"].startswith("http://127.0.0.1:")
    sys.addaudithook(reject_other_hosts)
    # Orbax asks a gRPC service, which the emulator lacks, for the bucket's layout.
    layout = mock.Mock(is_zonal=False, is_hns=False)
    with mock.patch.object(gcs_utils, "_get_bucket_info", return_value=layout):
        check_checkpoints()
