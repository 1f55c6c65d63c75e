"""Checkpoints on storage without `flock` or directory renames."""

import errno
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from tests.training.support import assert_same_run, fit


@pytest.fixture
def mounted_bucket(monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def rename_only_files(source, destination, rename=os.rename, **options):
        assert not os.path.isdir(source), "A directory was renamed."
        rename(source, destination, **options)

    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    monkeypatch.setattr(os, "rename", rename_only_files)
    monkeypatch.setattr(os, "replace", rename_only_files)


def test_a_mounted_bucket_resumes_also_after_corruption(tmp_path, mounted_bucket):
    fit(epochs=2, checkpoint_dir=tmp_path)
    (tmp_path / "fit_checkpoints/2/state/run.json").write_text("{}")
    assert_same_run(fit(epochs=3, checkpoint_dir=tmp_path), fit(epochs=3))
    assert (tmp_path / "fit_checkpoints/2.corrupt/state/run.json").read_text() == "{}"


def test_without_a_lock_the_later_run_takes_over(tmp_path, mounted_bucket):
    def start_second_run(*_):
        fit(epochs=2, checkpoint_dir=tmp_path)

    with pytest.raises(RuntimeError, match="taken over by another run"):
        fit(epochs=1, checkpoint_dir=tmp_path, callbacks=[start_second_run])
    assert_same_run(fit(epochs=2, checkpoint_dir=tmp_path), fit(epochs=2))


def test_storage_that_cannot_work_raises_before_the_first_step(tmp_path, monkeypatch):
    def fail_to_finalize(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", fail_to_finalize)
    with pytest.raises(OSError, match=r"cannot be written to checkpoint_dir.*not permitted"):
        fit(epochs=1, checkpoint_dir=tmp_path, callbacks=[lambda *_: pytest.fail("It trained.")])


def test_another_kind_of_url_raises(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="must be a path or a gs:// URL"):
        fit(epochs=1, checkpoint_dir="unsupported://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_run_on_google_cloud_storage_resumes_and_loads(monkeypatch):
    """Every client gets the emulator's address and anonymous credentials, before its import."""
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    download = emulator.objects.download

    def download_with_generation(request, response, storage, *arguments):
        """TensorStore needs this header of Cloud Storage, which the emulator omits."""
        download(request, response, storage, *arguments)
        if response.status < 300:
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = stored["generation"]

    monkeypatch.setattr(emulator.objects, "download", download_with_generation)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    file_system_options = json.dumps({"token": "anon", "endpoint_url": url})
    environment = {
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GS": file_system_options,
        "FSSPEC_GCS": file_system_options,
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "EPATH_USE_TF": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": url,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
    }
    with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        subprocess.run(
            [sys.executable, "-m", "tests.training.cloud_worker"],
            env=os.environ | environment,
            cwd=Path(__file__).parents[2],
            check=True,
            timeout=40,
        )
