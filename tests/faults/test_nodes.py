"""Several nodes, as processes on this machine with a working folder and a cache each, and only S3 in common."""

import json
import os
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from signal import SIGKILL, SIGUSR1

import pytest

from composer_lm.checkpoints.store import CheckpointStore
from data_tools.common.storage import Store
from tests import loopback, runs
from tests.faults.victim import SECONDS_TO_STOP, TRIPWIRE
from tests.processes import GROUP, LAUNCHER, Launch

pytestmark = pytest.mark.faults

SETTINGS = ["model.dropout=0.1", "max_duration=15ba", "fsdp_config.state_dict_type=sharded"]
SBATCH = ["bash", str(runs.ROOT / "examples/train.sbatch"), runs.GPT]
# Two nodes with a task each. Like the real one, it passes signals on, and ends with its tasks' highest status.
SRUN = f"""#!{sys.executable}
import os, signal, subprocess, sys
command = sys.argv[sys.argv.index("composer-lm") :]
step = dict(SLURM_STEP_ID="0", SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_STEP_NODELIST="127.0.0.[1,1]")
tasks = [subprocess.Popen(command, env=os.environ | step | dict(SLURM_NODEID=n, SLURM_LOCALID="0")) for n in "01"]
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
sys.exit(max([task.wait() for task in tasks]))
"""


def composer(node, port):
    options = f"-n 1 --world_size 2 --node_rank {node} --master_addr 127.0.0.1 --master_port {port}"
    return [sys.executable, "-m", "composer.cli.launcher", *options.split(), runs.TRAIN, runs.GPT], {}


def torchrun(node, port):
    options = f"--nnodes 2 --nproc-per-node 1 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split(), runs.TRAIN, runs.GPT], {}


def sagemaker(node, port):
    hosts = ["localhost", "algo-2"]
    told = {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[node], "MASTER_PORT": str(port)}
    told |= {"SM_MODEL_DIR": "ml/model", "SM_OUTPUT_DATA_DIR": "ml/output"}
    return [sys.executable, runs.TRAIN, "--precision", "fp32", "--recipe", runs.GPT], told


@contextmanager
def two_nodes(start, overrides, folder, **environment):
    port = loopback.free_port()
    with ExitStack() as stack:
        nodes = []
        for node in (0, 1):
            (folder / f"node{node}").mkdir(exist_ok=True)
            command, told = start(node, port)
            launch = Launch(1, overrides, folder / f"node{node}", command, **told, **environment)
            nodes.append(stack.enter_context(launch))
        yield nodes


@pytest.fixture(scope="module")
def corpus(s3_endpoint, tmp_path_factory):
    return runs.write_small_shards(tmp_path_factory.mktemp("corpus"), "s3://bucket/nodes/shards")


@pytest.fixture(scope="module")
def undisturbed(corpus, tmp_path_factory):
    """The first host's run folder, after a job on two SageMaker hosts."""
    folder = tmp_path_factory.mktemp("undisturbed")
    overrides = runs.tiny(corpus, "run", *SETTINGS, "save_folder=s3://bucket/nodes/undisturbed")
    with two_nodes(sagemaker, overrides, folder) as hosts:
        assert [host.wait() for host in hosts] == [0, 0], [host.output for host in hosts]
    return folder / "node0/run"


def test_sagemaker_hosts_shard_the_model_and_the_first_exports_it(undisturbed):
    summary = runs.summary(undisturbed)
    assert summary["parameters_on_rank_0"] < 0.6 * summary["parameters"]
    assert (undisturbed.parent / "ml/model/model.safetensors").exists()
    assert not (undisturbed.parents[1] / "node1/ml/model").exists()


def test_two_launchers_lose_a_node_and_go_on_from_empty_machines(corpus, undisturbed, tmp_path, s3, proxy):
    places = [f"save_folder={s3}", f"export_folder={s3}/model"]
    overrides = [f"--{setting}" for setting in runs.tiny(corpus, "run", *SETTINGS, *TRIPWIRE, *places)]
    with two_nodes(composer, overrides, tmp_path, TRIPWIRE="after_forward 8", TRIPWIRE_STICKS="1") as (first, second):
        assert first.wait_for((tmp_path / "node0/held").exists), first.output
        second.send(SIGKILL, GROUP)
        assert first.wait(SECONDS_TO_STOP) == 1
        assert "lost contact with another" in first.output and "Traceback" not in first.output, first.output
    assert CheckpointStore(Store(s3)).complete() == ["ba5"]
    assert json.loads(Store(f"{s3}/summary.json").read())["status"] == "failed"

    for node in ("node0", "node1"):
        assert list((tmp_path / node / "data").rglob("*.mds"))
        shutil.rmtree(tmp_path / node)
    fetched = Counter()
    proxy.rule = lambda method, path: fetched.update([path.rpartition("ba5/")[2]] * (method == "GET"))
    with two_nodes(torchrun, overrides, tmp_path) as nodes:
        assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    assert [fetched[f"__{part}_0.distcp"] for part in ("0", "1", "0_whole")] == [1, 1, 2]
    runs.assert_same_run(tmp_path / "node0/run", undisturbed)
    summary = json.loads(Store(f"{s3}/summary.json").read())
    assert (summary["status"], summary["resumed_from"]) == ("finished", [5])
    exported = undisturbed.parent / "ml/model/model.safetensors"
    assert Store(f"{s3}/model/model.safetensors").read() == exported.read_bytes()


def test_nodes_that_share_no_disk_are_refused_a_local_save_folder(corpus, tmp_path):
    with two_nodes(sagemaker, runs.tiny(corpus, "run"), tmp_path) as hosts:
        assert [host.wait() for host in hosts] == [2, 2]
        assert all("is another folder on node 1" in host.output for host in hosts)


def slurm(folder, srun):
    """The environment of a batch script, with stand-ins for SLURM's commands."""
    for name, script in {"srun": srun, "scontrol": '#!/bin/sh\necho "$@" >> scontrol.log\n'}.items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"PATH": path, "SLURM_JOB_ID": "4242", "SLURM_NTASKS": "2", "MASTER_PORT": str(loopback.free_port())}


def test_the_sbatch_example_saves_and_requeues_when_warned(corpus, undisturbed, tmp_path):
    overrides, job = runs.tiny(corpus, "run", *SETTINGS, *TRIPWIRE), slurm(tmp_path, SRUN)
    with Launch(1, overrides, tmp_path, SBATCH, TRIPWIRE="after_forward 7", **job) as script:
        assert script.wait_for((tmp_path / "held").exists), script.output
        script.send(SIGUSR1, LAUNCHER)
        script.wait(SECONDS_TO_STOP)
    assert (runs.summary(tmp_path / "run")["checkpoint"], runs.summary(tmp_path / "run")["status"]) == (
        "ba8",
        "preempted",
    )
    assert (tmp_path / "scontrol.log").read_text() == "requeue 4242\n"
    assert runs.series(tmp_path / "run", "train/loss") == runs.series(undisturbed, "train/loss")[:8]


@pytest.mark.parametrize("status", [0, 143])
def test_the_sbatch_example_does_not_requeue_an_end_or_a_crash(tmp_path, status):
    with Launch(1, [], tmp_path, SBATCH, **slurm(tmp_path, f"#!/bin/sh\nexit {status}\n")) as script:
        assert script.wait() == status
    assert not (tmp_path / "scontrol.log").exists()
