"""The baselines: other tools and pipelines that expand a workload, each with its fastest known options."""

import functools
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from workloads import Workload

INSTALL_HELP = """\
Baselines whose programs are not on PATH are skipped. To install all of them:
  micromamba create -n baselines -c conda-forge s5cmd rclone lbzip2 isa-l && micromamba activate baselines
  pip install boto3 rapidgzip indexed_bzip2
  cargo install ripunzip s3-unspool-cli"""

BOTO3 = f"python3 {shlex.quote(str(Path(__file__).resolve().with_name('boto3_baseline.py')))}"
RCLONE = (
    "rclone -q --config /dev/null --s3-provider Other --s3-env-auth --s3-endpoint $AWS_ENDPOINT_URL"
    " --s3-no-check-bucket --s3-no-head --s3-disable-checksum --s3-use-unsigned-payload=true --ignore-checksum"
    " --s3-upload-concurrency 16 --s3-upload-cutoff 16M --s3-chunk-size 8M --transfers 128 --no-check-dest"
)
S5CMD = "s5cmd --log error"

# A staged baseline downloads the input to a RAM disk, extracts it there, and uploads the result.
EXTRACT_COMMANDS = {
    "zip": "ripunzip -q unzip-file -d out in/*",
    "tar": "tar -xf in/* -C out",
    "tgz": "igzip -dc in/* | tar -x -C out",
    "gz": "igzip -dc in/* > out/{stem}",
    "bz2": "ibzip2 -dc in/* > out/{stem}",
    "prefix": "igzip -d --rm in/* && rmdir out && mv in out",
}
# The download command and the upload command of each transfer tool.
TRANSFER_COMMANDS = {
    "s5cmd": (f"{S5CMD} cp -c 16 -p 8 's3://src/in/*' in/", f"{S5CMD} cp -c 16 -p 8 out/ s3://sink/out/"),
    "rclone": (
        f"{RCLONE} copy --multi-thread-streams 16 --multi-thread-cutoff 16M --multi-thread-chunk-size 8M"
        " --use-server-modtime --s3-no-head-object :s3:src/in/ in",
        f"{RCLONE} copy --multi-thread-streams 16 out :s3:sink/out",
    ),
}

# A piped baseline streams the input from s5cmd through a decoder into an uploader.
PIPE_DECODERS = {"gz": ["igzip", "rapidgzip"], "bz2": ["lbzip2", "ibzip2"]}
PIPE_UPLOADERS = {"s5cmd": f"{S5CMD} pipe -c 16 -p 8 s3://sink/out/", "rclone": f"{RCLONE} rcat :s3:sink/out/"}


@dataclass
class Baseline:
    name: str
    dependencies: list[str]
    script: str
    # A serial baseline uploads one member at a time, so it needs minutes for thousands of members.
    is_serial: bool = False


@functools.cache
def is_installed(dependency: str) -> bool:
    if dependency == "boto3":
        return subprocess.run(["python3", "-c", "import boto3"], capture_output=True).returncode == 0
    return shutil.which(dependency) is not None


def list_baselines(workload: Workload) -> list[Baseline]:
    """Returns every baseline that supports the input format of `workload`, installed or not."""
    input_format = workload.input_format
    key = workload.source_key
    stem = Path(key).stem
    baselines = [
        Baseline("boto3 recipe", ["boto3"], f"{BOTO3} {input_format} {key} 1", is_serial=True),
        Baseline("boto3 x64", ["boto3"], f"{BOTO3} {input_format} {key} 64"),
    ]
    extract_command = EXTRACT_COMMANDS[input_format].format(stem=stem)
    for tool, (download_command, upload_command) in TRANSFER_COMMANDS.items():
        script = f"mkdir in out; {download_command}; {extract_command}; {upload_command}"
        baselines.append(Baseline(f"{tool} staged", [tool, extract_command.split()[0]], script))
    if input_format == "zip":
        script = f"s3-unspool unzip -q --concurrency 256 s3://src/{key} s3://sink/out/"
        baselines.append(Baseline("s3-unspool", ["s3-unspool"], script))
    if input_format in ("zip", "tar", "tgz"):
        script = f"{RCLONE} archive extract :s3:src/{key} :s3:sink/out"
        baselines.append(Baseline("rclone archive", ["rclone"], script, is_serial=True))
    for decoder in PIPE_DECODERS.get(input_format, []):
        for tool, upload_command in PIPE_UPLOADERS.items():
            script = f"{S5CMD} cat -c 16 -p 8 s3://src/{key} | {decoder} -dc | {upload_command}{stem}"
            baselines.append(Baseline(f"{decoder} | {tool}", ["s5cmd", decoder, tool], script))
    return baselines
