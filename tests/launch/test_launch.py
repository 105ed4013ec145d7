"""`isoflop launch`: real processes and a real Slurm, and stand-ins for nvidia-smi and gcloud."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from isoflop.launch import cli
from tests import tiny
from tests.processes import start, wait_until_gone

NASTY = 'it\'s a $(touch hacked) `dir`; "x"  y'
V4 = "--create=v4-8", "--runtime=tpu-ubuntu2204-base"
ONE_ARM = ["--gin.ARMS={'mlm': ['objectives/mlm.gin']}", "--gin.BUDGETS=[1e8]", "--gin.SEEDS=[0]"]

# The synopses in gcloud's reference. --project is open to all of its commands.
_SSH = (
    "dry-run force-key-file-overwrite internal-ip plain ssh-key-file strict-host-key-checking "
    "worker zone ssh-key-expiration ssh-key-expire-after project"
)
DOCUMENTED = {
    "ssh": f"{_SSH} ssh-flag command output-directory",
    "scp": f"{_SSH} compress recurse scp-flag",
    "create": "zone version async boot-disk data-disk description internal-ips labels metadata "
    "network preemptible reserved scopes service-account spot accelerator-type topology type "
    "project",
}

# Each of two folders is a host's home. An install is only recorded.
GCLOUD = """
import json, os, pathlib, shutil, subprocess, sys
here = pathlib.Path(__file__).parent.parent
with open(here / "calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
verb, *words = sys.argv[4:]
for home in here / "host0", here / "host1":
    home.mkdir(exist_ok=True)
    if verb == "scp":
        shutil.copy(words[0], home / words[1].partition(":")[2])
    if verb == "ssh":
        script = next(word for word in words if word.startswith("--command="))[10:]
        subprocess.run(["bash", "-c", script], cwd=home, check=True)
"""
PIP = """
import os, shutil
for program in "tools/bin/uv", "venv/bin/python":
    os.makedirs(os.path.dirname(program), exist_ok=True)
    shutil.copy(os.path.dirname(__file__) + "/recorder", program)
"""
RECORDER = """
import json, os, sys
if "isoflop" in sys.argv:
    with open("started.partial", "w") as file:
        json.dump([os.environ["ISOFLOP_HOSTS"], *sys.argv[1:]], file)
    os.rename("started.partial", "started")
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts stand-ins on a PATH that has no real gcloud, Slurm or nvidia-smi."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "mkdir", "flock", "tar", "gzip", "nohup", "true", "touch"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def add(name, python):
        (folder / name).write_text(f"#!{sys.executable}\n{python}")
        (folder / name).chmod(0o755)

    return add


@pytest.fixture(scope="module")
def study_flags(corpus, data_dir):
    return lambda folder: [*tiny.study_flags(corpus, data_dir, folder)[1:], *ONE_ARM]


@pytest.fixture(scope="module")
def results(study_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_one_process")
    assert cli.run(["compare", *study_flags(folder)]) == 0
    return (folder / "results.csv").read_bytes()


def test_jobs_go_to_the_gpus_that_are_free(isoflop, programs, study_flags, corpus, tmp_path):
    rows = "".join(f"{n}, {used}, 81559\n" for n, used in enumerate([4, 60000, 0, 300, 0]))
    programs("nvidia-smi", f"print({rows!r}, end='')")

    def shares(*flags):
        out = isoflop("launch", "local", "--dry_run", *flags).out
        return re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", out)

    study, run = study_flags(tmp_path / "out"), tiny.pretrain_flags(corpus, tmp_path / "out")[1:]
    assert shares(*study) == ["0", "2", "3", "4"]
    assert shares(*study, "--gpus=2") == shares(*run, "--hosts=2") == ["0,2", "3,4"]
    assert shares(*run) == ["0,2,3,4"]
    assert "5 GPUs, and 4 are free" in isoflop("launch", "local", *run, "--gpus=5", status=2).err
    assert not (tmp_path / "out").exists()


def test_without_gpus_each_worker_gets_cores_of_its_own(
    isoflop, programs, study_flags, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 8, 9}, raising=False)

    def workers(*flags):
        out = isoflop("launch", "local", "--dry_run", *study_flags(tmp_path / "out"), *flags).out
        return re.findall(r"(?m)^(?:\S+=cpu taskset --cpu-list (\S+))?.* --worker=(\d+)$", out)

    assert workers("--jobs=2") == [("", "2")] * 2  # This PATH has no taskset yet.
    programs("taskset", "")
    programs("nvidia-smi", "print('0, 80000, 81559')")
    assert workers("--cpu", "--jobs=2") == [("2,3,4", "2"), ("8,9", "2")]
    assert workers("--cpu", "--jobs=6") == [("", "6")] * 6


def test_a_printed_command_does_what_was_asked(isoflop, programs, corpus, tmp_path):
    flags = tiny.pretrain_flags(corpus, tmp_path / NASTY)[1:]
    command = isoflop("launch", "local", "--dry_run", *flags).out
    subprocess.run(["bash", "-c", command], check=True, cwd=tmp_path, env=os.environ | tiny.FOUND)
    assert tiny.logged(tmp_path / NASTY)[-1]["step"] == 6
    assert not (tmp_path / "hacked").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["slurm", "--gin.BATCH_SIZ=2"], "Did you mean BATCH_SIZE?"),
        (["slurm", "--partition=a\ntouch hacked"], "on one line"),
        (["slurm", "--sbatch=array=0-9"], "itself"),
        (["slurm", "--minutes=1"], "leaves nothing"),
        (["slurm", "--gin.MODEL_DIR=100%j"], "cannot write its logs"),
        (["slurm"], "no sbatch"),
        (["tpu", "--name=a b", "--zone=z"], "no name of a TPU"),
        (["tpu", "--name=a", "--zone=z", "--create=v4-8"], "go together"),
        (["tpu", "--name=a", "--zone=z", "--gin.MODEL_DIR=out"], "another folder on each host"),
        (["tpu", "--name=a", "--zone=z"], "would not reach the TPU"),
        (["tpu", "--name=a", "--zone=z", "--gin.CORPUS=corpus"], "Data is not copied"),
        (["tpu", "--name=a", "--zone=z", "--gin.CORPUS=None"], "No data is named"),
        (["tpu", "--name=a", "--zone=z", *V4, "--gin.TENSOR_SHARDS=8"], "devices, 4."),
        (["slurm", "--dry_run", "--gin.CORPUS=nope"], "CORPUS: "),
        (["slurm", "--dry_run", "--gin.INITIAL_CHECKPOINT_PATH=nope"], "no checkpoint in"),
        (["slurm", "--dry_run", "--gpus=6", "--gin.TENSOR_SHARDS=4"], "devices, 6."),
        (["local", "--jobs=2"], "is for a study"),
    ],
)
def test_a_mistake_launches_nothing(isoflop, programs, corpus, tmp_path, flags, message):
    run = tiny.pretrain_flags(corpus, tmp_path / "out")[1:]
    assert message in isoflop("launch", flags[0], *run, *flags[1:], status=2).err
    assert not (tmp_path / "out").exists()


def test_every_tpu_host_gets_the_files_and_the_words(isoflop, programs, tmp_path, monkeypatch):
    for name, text in {"gcloud": GCLOUD, "python3": PIP, "recorder": RECORDER}.items():
        programs(name, text)
    for name in ("my study.gin", "mine/code.py", "secret.txt", ".git/hook.py", "env/site.py"):
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text("")
    (tmp_path / "work/env/pyvenv.cfg").touch()
    monkeypatch.chdir(tmp_path / "work")
    flags = [
        "launch", "tpu", "--name=pod", "--zone=us-east5-a", "--project=p", "--create=v5p-32",
        "--runtime=v2-alpha-tpuv5", "--spot", "--gin_file=recipes/t5_base.gin",
        "--gin_file=my study.gin", "--gin.CORPUS=/text", f"--gin.MODEL_DIR=/shared/{NASTY}",
    ]  # fmt: skip
    printed = [
        shlex.split(line, comments=True) for line in isoflop(*flags, "--dry_run").out.splitlines()
    ]
    assert not (tmp_path / "calls").exists()
    isoflop(*flags)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert [["gcloud", *call] for call in calls] == list(filter(None, printed))
    assert [call[3] for call in calls] == ["create", "scp", "ssh", "ssh"]
    for call in calls:
        assert call[:3] == ["compute", "tpus", "tpu-vm"]
        used = {word[2:].partition("=")[0] for word in call if word.startswith("--")}
        assert {"zone"} <= used <= set(DOCUMENTED[call[3]].split())

    for host in ("host0", "host1"):
        (work,) = (tmp_path / host).glob("isoflop-launches/*/work")
        pid = int((work / "../../pid").read_text())
        wait_until_gone(p for p in psutil.process_iter() if p.pid == pid)
        assert json.loads((work / "started").read_text()) == [
            "auto", "-m", "isoflop", "train", "--gin_file=recipes/t5_base.gin",
            "--gin_file=my study.gin", "--gin_bindings=CORPUS = '/text'",
            f"--gin_bindings=MODEL_DIR = {'/shared/' + NASTY!r}",
        ]  # fmt: skip
        assert set(tiny.contents(work)) == {"my study.gin", "mine/code.py", "started", ".keep"}
        assert (work / "../isoflop/gin/recipes/t5_base.gin").exists()
        assert "\njax[tpu]==" in (work / "../requirements.txt").read_text()
    assert not list(tmp_path.rglob("hacked"))


def test_slurms_arrays_wait_for_the_jobs_they_need(isoflop, programs, study_flags, tmp_path):
    flags = [*study_flags(tmp_path / "out"), "--gin.FINETUNE_SEEDS=[0, 1]", "--gpus=8", "--hosts=2"]
    flags.append("--gin.BATCH_SIZE=16")
    scripts = isoflop("launch", "slurm", "--dry_run", *flags).out.split("#!/bin/bash")[1:]
    found = [dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", script)) for script in scripts]
    assert [(s.get("array"), s.get("dependency"), s.get("gpus-per-node")) for s in found] == [
        ("0-1%2", None, "8"),
        ("0-1%2", "afterany:JOB1_0", "8"),
        ("0-1%2", "afterany:JOB1_1", "8"),
        (None, "afterany:JOB1:JOB2:JOB3", None),
    ]
    assert not (tmp_path / "out").exists()


def test_a_failed_job_is_listed_after_the_others_are_done(isoflop, study_flags, results, tmp_path):
    flags = ["compare", *study_flags(tmp_path)]
    listed = isoflop("launch", "local", "--dry_run", *flags[1:]).out
    key = re.search(r"(?m)^(\w+) mlm at 1e8, seed 0$", listed)[1]
    (obstacle := tmp_path / f"pretrain/old-{key}/metrics.jsonl").parent.mkdir(parents=True)
    obstacle.touch()
    failed = isoflop(*flags, status=1)
    assert "2 of the study's 4 jobs did not finish" in failed.err
    assert re.search(r"\n  mlm at 1e8, seed 0: .* is no run folder", failed.err)
    assert "no_pretraining" in (tmp_path / "results.csv").read_text()
    assert "is no run folder" in isoflop(*flags, f"--job={key}", status=1).err
    assert "has no job" in isoflop(*flags, "--job=0123", status=2).err
    shutil.rmtree(obstacle.parent)
    isoflop(*flags)
    assert (tmp_path / "results.csv").read_bytes() == results


@pytest.mark.slow
def test_a_study_outlives_a_worker_that_is_killed(isoflop, study_flags, results, tmp_path):
    flags = ["launch", "local", "--jobs=2", *study_flags(tmp_path)]
    launcher = start(flags, stderr=subprocess.PIPE)
    children = psutil.Process(launcher.pid).children
    while not (workers := [child for child in children() if "--worker=2" in child.cmdline()]):
        time.sleep(0.01)
    workers[0].kill()
    assert "Its process was ended by SIGKILL." in launcher.communicate()[1].decode()
    assert launcher.returncode == 1
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 2
    isoflop(*flags)
    assert (tmp_path / "results.csv").read_bytes() == results


def with_slurm(script, folder):
    starter = tiny.ROOT / "scripts/with_slurm.sh"
    if not os.environ.get("CI") and subprocess.run([starter, "true"]).returncode:
        pytest.skip("Slurm cannot be started here")
    command = [starter, "bash", "-euc", script]
    options = {"cwd": folder, "env": os.environ | tiny.FOUND, "text": True, "timeout": 900}
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def launch_line(*flags):
    return shlex.join([sys.executable, "-m", "isoflop", "launch", "slurm", *flags])


@pytest.mark.slow
def test_a_study_runs_through_a_real_slurm(isoflop, study_flags, results, tmp_path):
    folder = tmp_path / NASTY
    flags = [*study_flags(folder), "--sbatch=comment=it's mine"]
    printed = isoflop("launch", "slurm", "--dry_run", *flags).out
    out = with_slurm(f"ss -Hltn; {launch_line(*flags, '--wait')}", tmp_path)
    assert set(re.findall(r"LISTEN +\d+ +\d+ +(\S+):", out)) == {"127.0.0.1"}
    assert "gain over no pretraining" in out
    assert (folder / "results.csv").read_bytes() == results
    scripts = [file.read_text() for file in folder.glob("slurm/*_submission.sh")]
    assert len(scripts) == 4
    for script in scripts:
        assert re.sub("afterany.*", "", script) in re.sub("afterany.*", "", printed)
    assert not list(tmp_path.rglob("hacked"))


@pytest.mark.slow
def test_a_job_given_notice_saves_and_is_requeued(isoflop, corpus, tmp_path):
    def flags(name):
        return [*tiny.pretrain_flags(corpus, tmp_path / name, steps=1500), "--gin.LOG_PERIOD=7"]

    isoflop(*flags("unbroken"))
    with_slurm(
        f"""{launch_line(*flags("out")[1:])}
        until [ -s out/metrics.jsonl ]; do sleep 0.02; done
        scancel --signal=USR2 1
        until [ "$(squeue -ho %T)" = PENDING ]; do sleep 0.2; done
        scontrol update job=1 StartTime=now
        while [ -n "$(squeue -h)" ]; do sleep 0.2; done""",
        tmp_path,
    )
    log = (tmp_path / "out/slurm/1_0_log.out").read_text()
    assert re.search("(?s)isoflop: stopped.*Found the checkpoint.*Finished", log)
    assert tiny.logged(tmp_path / "out") == tiny.logged(tmp_path / "unbroken")
