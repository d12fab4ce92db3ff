"""Following a job's log over a connection that breaks, with a scripted stand-in for the server."""

import os
from unittest.mock import Mock

import pytest
from ray.job_submission import JobStatus

from optworkers.engine.ray import jobs
from optworkers.errors import RunStoppedError

RUNNING = Mock(status=JobStatus.RUNNING)
SUCCEEDED = Mock(status=JobStatus.SUCCEEDED, driver_exit_code=0)


@pytest.fixture
def client(monkeypatch):
    client = Mock()
    monkeypatch.setattr(jobs, "jobs_client", lambda *_: client)
    monkeypatch.setattr(jobs, "RECONNECT_SECONDS", 0)
    monkeypatch.setattr(jobs, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(jobs, "logging", Mock())
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return client


async def cut_off_after(*chunks):
    for chunk in chunks:
        yield chunk
    raise RuntimeError("WebSocket connection closed unexpectedly")


def test_a_cut_connection_loses_and_repeats_nothing(client):
    client.get_job_info.side_effect = [RUNNING, RUNNING, SUCCEEDED]
    client.tail_job_logs.side_effect = [cut_off_after("a\n", "b\n"), cut_off_after("a\nb\nc\n")]
    client.get_job_logs.return_value = "a\nb\nc\nd\n"
    shown = []
    assert jobs.JobServer("http://127.0.0.1:8265").follow("job", shown.append) == 0
    assert shown == ["a\n", "b\n", "c\n", "d\n"]


def test_a_lost_server_leaves_the_job_running(client):
    client.get_job_info.side_effect = [RUNNING, ConnectionError()]
    client.tail_job_logs.side_effect = [cut_off_after("a\n")]
    with pytest.raises(RunStoppedError, match="may still be running"):
        jobs.JobServer("http://127.0.0.1:8265").follow("job", print)
    client.stop_job.assert_not_called()
