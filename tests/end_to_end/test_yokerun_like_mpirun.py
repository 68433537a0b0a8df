"""The same command lines give the same output and status under mpirun and yokerun, on a host without GPUs."""

import re
import shlex
import shutil

import pytest
from fake_hosts import MPIRUN, with_gpus
from harness import YOKERUN, run

RANK = "sh -c 'echo $OMPI_COMM_WORLD_RANK of $OMPI_COMM_WORLD_SIZE'"
CORES = "sh -c 'echo $OMPI_COMM_WORLD_RANK $(grep Cpus_allowed_list /proc/self/status)'"
KEYS = "-np 1 sh -c 'echo $OMPI_COMM_WORLD_RANK ${KEY-unset} $HF_TOKEN $(env | grep -c =[p]rivate)'"
AWKWARD = shlex.join(["two  words", "it's", '"quoted"', "$HOME", "`id`", "", "*", "a\\b", "é", "-np", "--dry-run"])
# mpirun 4.1 prints this in some runs of one line and not in others.
SOMETIMES = r"(?s)-+\nmpirun detected that one or more processes exited.*?-\n"

# Each line, and whether it succeeds.
LINES = [
    (RANK, True),
    (f"-np 1 {RANK}", True),
    (f"-n 5 --oversubscribe {RANK}", True),
    (f"--np 3 --map-by :OVERSUBSCRIBE {RANK}", True),
    (f"-H localhost {RANK}", True),
    (f"-H localhost,localhost,localhost --bind-to none {RANK}", True),
    (f"--host localhost:4 -c 3 --bind-to none {RANK}", True),
    (f"--hostfile hosts --bind-to none {RANK}", True),
    (f"-machinefile hosts -H localhost:2 {RANK}", True),
    (f"--hostfile hosts -N 2 {RANK}", True),
    (f"--hostfile hosts -npernode 1 {RANK}", True),
    (f"--hostfile hosts --map-by ppr:2:node {RANK}", True),
    (f"-np 1 --bind-to core {CORES}", True),
    (f"-np 2 --oversubscribe --bind-to none {CORES}", True),
    (f"-np 1 --map-by slot:PE=1 {CORES}", True),
    (f"-np 1 printf '[%s]\\n' {AWKWARD}", True),
    ("-np 1 -x GIVEN='a b=$c' -x INHERITED -x MY_TOKEN=t printenv GIVEN INHERITED MY_TOKEN HF_TOKEN", True),
    ("-np 1 --mca mca_base_env_list 'GIVEN=1;INHERITED' printenv GIVEN INHERITED HF_TOKEN", True),
    ("-np 1 -x RANK=7 -x WORLD_SIZE=16 printenv RANK WORLD_SIZE", True),
    ("-np 1 --mca btl self,tcp printenv OMPI_MCA_btl", True),
    ("-np 1 -wdir tools pwd", True),
    ("-np 1 -wdir tools ./tool", True),
    ("-np 1 --path {folder}/tools tool", True),
    ("-np 1 here", True),
    ("-np 1 sh -c 'echo $0; grep -e SigBlk -e SigIgn /proc/self/status; ls /proc/self/fd'", True),
    ("-np 1 --allow-run-as-root --tag-output echo tagged", True),
    ("-np 1 -- echo after dashes", True),
    ("--oversubscribe -np 1 -x A=first printenv A : -np 2 -x A=second -wdir tools sh -c 'echo $A $PWD'", True),
    (f"--oversubscribe -x KEY=private {KEYS} : {KEYS}", True),
    (f"--oversubscribe {KEYS} : -x KEY=private -x HF_TOKEN=hf_2 {KEYS} : {KEYS}", True),
    (f"--oversubscribe -x KEY=a {KEYS} : -x KEY=b {KEYS} : -x KEY= {KEYS} : {KEYS}", True),
    (f"--oversubscribe -x HF_TOKEN {KEYS} : -x HF_TOKEN=hf_2 {KEYS}", True),
    ("--oversubscribe --app programs", True),
    ("--oversubscribe -np 2 sh -c 'echo $OMPI_COMM_WORLD_RANK read $(cat)'", True),
    ("--oversubscribe -np 2 --stdin none sh -c 'echo $OMPI_COMM_WORLD_RANK read $(cat)'", True),
    ("--version", True),
    ("-np 1 sh -c 'echo out; echo err >&2; exit 7'", False),
    ("-np 1 --timeout 1 sleep 30", False),
    ("-np 1 no-such-program", False),
    ("-np 1 ./hosts", False),
    ("-np 100000 true", False),
    ("-H localhost:1 -np 2 true", False),
    ("--hostfile no-such-file true", False),
    ("--no-such-option true", False),
    ("-np 1", False),
    ("-np", False),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tools").mkdir()
    for script in (tmp_path / "here", tmp_path / "tools" / "tool"):
        script.write_text(f"#!/bin/sh\necho {script.name} ran\n")
        script.chmod(0o755)
    (tmp_path / "hosts").write_text("# One host\nlocalhost slots=3\n")
    (tmp_path / "programs").write_text("-np 1 echo one\n-np 1 echo two\n")
    return tmp_path


def outcome(launcher, line, folder):
    """Ranks print in any order, and job and process ids change from run to run."""
    env = with_gpus("", INHERITED="from the shell", HF_TOKEN="hf_1")
    words = shlex.split(line.replace("{folder}", str(folder)))
    # mpirun 4.1 can crash on input for a rank that has already exited.
    stdin = "input\n" if "$(cat)" in line else ""
    result = run([launcher, *words], status=None, stdin=stdin, cwd=folder, env=env, timeout=30)
    stdout = re.sub(r"prterun-\S+@", "", result.stdout)
    stderr = set(re.sub(r"\d+", "N", re.sub(SOMETIMES, "", result.stderr)).splitlines())
    return result.returncode, sorted(stdout.splitlines()), stderr


@pytest.mark.parametrize(("line", "succeeds"), LINES)
def test_same_output_and_status(line, succeeds, folder):
    expected = outcome(MPIRUN, line, folder)
    assert (expected[0] == 0 and bool(expected[1])) == succeeds, expected
    assert outcome(YOKERUN, line, folder) == expected


def test_same_output_files(folder):
    def files(launcher):
        outcome(launcher, f"-np 1 --output-filename {{folder}}/logs/job {RANK}", folder)
        texts = sorted(path.read_text() for path in (folder / "logs").rglob("*") if path.is_file())
        shutil.rmtree(folder / "logs")
        return [text for text in texts if text]

    assert files(MPIRUN) == files(YOKERUN) == ["0 of 1\n"]


def test_a_file_gets_all_output_in_order(tmp_path):
    script = "seq 200000; sleep 0.3; echo warning >&2; sleep 0.3; printf end"
    with (tmp_path / "log").open("w") as log:
        run([YOKERUN, "-np", 1, "sh", "-c", script], stdout=log, stderr=log)
    assert (tmp_path / "log").read_text().split("\n") == [*map(str, range(1, 200001)), "warning", "end"]


@pytest.mark.parametrize("line", ["echo lost >/dev/full", "--dry-run true >/dev/full", "echo lost >&- <&-"])
def test_lost_output_is_an_error_unlike_under_mpirun(line):
    result = run(["sh", "-c", f'exec "$0" -np 1 {line}', YOKERUN], status=1)
    assert result.stderr.count("yokerun: error: cannot write to stdout") == 1


def test_runs_from_a_folder_with_a_blank_in_its_name(tmp_path):
    (tmp_path / "my tools").mkdir()
    copy = shutil.copy(YOKERUN, tmp_path / "my tools")
    assert run([copy, "-np", "1", "printenv", "WORLD_SIZE"]).stdout == "1\n"


@pytest.mark.parametrize("option", ["--grace soon", "--grace=-1", "--grace nan", "--iface=", "--share-gpu=2"])
def test_a_bad_value_of_its_own_options_is_named(option):
    assert re.split("[ =]", option)[0] in run([YOKERUN, *option.split(), "true"], status=2).stderr
