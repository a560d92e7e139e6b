"""Two processes on the loopback address."""

import ipaddress
import json
import signal
import socket
from unittest import mock

import pytest

from cvljax.cli import main
from cvljax.cli._startup import join_processes
from cvljax.tasks import VQA
from tests.helpers import close
from tests.runs import finish, fit, log, start, weights
from tests.toy import Stoppable, Toy, Watched


def both(task, folders, *flags, variables=({}, {}), more=((), ())):
    # Gloo listens on the address of the host's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this host's name is not a loopback address")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = (*flags, "--coordinator", address, "--processes", 2, "--devices", 2)
    processes = [
        start(task, folders[i], *flags, *more[i], "--process-index", i, **variables[i])
        for i in (0, 1)
    ]
    try:
        return [finish(process) for process in processes]
    finally:
        processes[1].kill()


def figures(run):
    return [{k: v for k, v in row.items() if k != "split"} for row in log(run)]


def assert_alike(kind, run, other):
    for row, expected in zip(figures(run), figures(other), strict=True):
        close(row, expected, atol=1e-4)
    found, expected = weights(kind, run), weights(kind, other)
    if kind is VQA:
        # A softmax ignores this bias, so its gradient is rounding error, which Adam scales up.
        for each in (found, expected):
            del each["network"]["attention"]["bias"]
    close(found, expected, atol=1e-4)


@pytest.mark.slow
def test_each_reads_its_share_and_one_writes(tmp_path, monkeypatch):
    reads = [tmp_path / f"reads{i}" for i in range(3)]
    folders, variables = [tmp_path / "0", tmp_path / "1"], [{"TOY_READS": x} for x in reads]
    ends = both("tests.toy:Watched", folders, variables=variables)
    assert [status for status, _ in ends] == [0, 0], ends
    assert ["Report" in output for _, output in ends] == [True, False]
    assert not folders[1].exists()
    monkeypatch.setenv("TOY_READS", str(reads[2]))
    result = fit(Watched(), tmp_path / "alone")
    first, second, whole = ([*map(json.loads, x.read_text().splitlines())][:12] for x in reads)
    assert [a + b for a, b in zip(first, second, strict=True)] == whole
    assert_alike(Watched, folders[0], tmp_path / "alone")
    close(json.loads((folders[0] / "result.json").read_text())["metrics"], result["metrics"], 1e-4)


@pytest.mark.slow
def test_one_signal_stops_both_and_they_resume(tmp_path):
    folders, number = [tmp_path / "0", tmp_path / "1"], int(signal.SIGTERM)
    ends = both("tests.toy:Stoppable", folders, variables=({}, {"TOY_SIGNAL": number}))
    assert [status for status, _ in ends] == [128 + number] * 2, ends
    # The folder now belongs to the process that JAX counts second.
    ends = both("tests.train.renumbered:Stoppable", folders[::-1])
    assert [status for status, _ in ends] == [0, 0], ends
    assert ["Report" in output for _, output in ends] == [False, True]
    assert not folders[1].exists()
    fit(Stoppable(), tmp_path / "alone")
    assert_alike(Stoppable, folders[0], tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--seed", 1), "differ in their seed"), (("--data", "absent"), "absent does not exist")],
)
def test_a_mistake_in_one_ends_both(tmp_path, flags, message):
    for status, output in both("tests.toy:Toy", [tmp_path] * 2, more=((), flags)):
        assert (status, message in output) == (2, True), output


@pytest.mark.slow
def test_a_built_in_task_with_partners_from_the_other_process(tmp_path):
    flags = ("--preset", "quick", "--method", "counterfactual", "--steps", 6, "--batch-size", 10)
    ends = both("vqa", [tmp_path / "two"] * 2, *flags)
    assert [status for status, _ in ends] == [0, 0], ends
    fit(VQA.from_preset("quick", method="counterfactual", steps=6, batch_size=10), tmp_path / "one")
    assert_alike(VQA, tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 2", "go together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-index 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-index 2", "below 2"),
    ],
)
def test_nothing_is_guessed_about_the_cluster(capsys, flags, message):
    assert main(["train", f"tests.toy:{Toy.name}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("chosen", "bound"), [("", "127.0.0.1:9"), ("127.0.0.2:8", "127.0.0.2:8")])
def test_the_coordinator_listens_only_where_it_is_told(monkeypatch, chosen, bound):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", chosen)
    with mock.patch("jax.distributed.initialize") as initialize, mock.patch("jax.config.update"):
        join_processes("127.0.0.1:9", 2, 0)
    assert initialize.call_args.kwargs["coordinator_bind_address"] == bound
