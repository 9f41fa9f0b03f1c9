#!/usr/bin/env python3
"""Runs s3unpack and the baselines alternately against the S3 simulator, verifies every output, and prints the medians.

Requires Linux, Python 3.11 and GNU time. Keep the machine otherwise idle.
"""

import argparse
import dataclasses
import json
import shlex
import statistics
import sys
from pathlib import Path

from baselines import INSTALL_HELP, is_installed, list_baselines
from chart import S3UNPACK, ResultsByTool, render_chart
from testbed import (
    GNU_TIME,
    NETWORK_PROFILES,
    TARGET_DIRECTORY,
    Measurement,
    Testbed,
    VerificationError,
    build_simulator,
)
from workloads import SCALE_WORKLOADS, STANDARD_WORKLOADS, Workload, load_workload

# `--peers quick` skips the serial baselines on workloads with more members than this.
MAX_SERIAL_MEMBER_COUNT = 500
# GNU time reports CPU time in multiples of this value.
CPU_TIME_RESOLUTION_S = 0.01


def parse_arguments() -> argparse.Namespace:
    epilog = (
        f"workloads:       {', '.join(STANDARD_WORKLOADS)}\n"
        f"scale workloads: {', '.join(SCALE_WORKLOADS)}\n"
        "  These run only if named, without baselines, at a tenth of the size and then at full size.\n"
        f"  They use up to 8 GB of memory.\n\n{INSTALL_HELP}"
    )
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", default=list(STANDARD_WORKLOADS), metavar="WORKLOAD", help="default: all but scale"
    )
    parser.add_argument("--bin", type=Path, default=TARGET_DIRECTORY / "release/s3unpack", help="the binary to measure")
    parser.add_argument("--options", default="", help="extra options for expand, such as --options='--memory 64MiB'")
    parser.add_argument("--network", choices=NETWORK_PROFILES, default="ec2", help="the network profile (default: ec2)")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each tool (default: 3)")
    parser.add_argument("--seed", type=int, default=1, help="the seed for generating the inputs")
    parser.add_argument("--size", type=float, default=1.0, help="the input scale factor, such as 0.01 for a smoke test")
    parser.add_argument(
        "--peers",
        dest="baseline_set",
        choices=["none", "quick", "all"],
        default="quick",
        help="the baselines to run; `all` includes those that take minutes",
    )
    parser.add_argument(
        "--data", type=Path, default=TARGET_DIRECTORY / "bench-data", help="the input cache (2 GB at full size)"
    )
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--svg", type=Path, help="write a bar chart to this file")
    args = parser.parse_args()
    if unknown_names := set(args.workloads) - STANDARD_WORKLOADS.keys() - SCALE_WORKLOADS.keys():
        parser.error(f"unknown workload: {', '.join(unknown_names)}")
    for program_path in (args.bin, Path(GNU_TIME)):
        if not program_path.is_file():
            parser.error(f"{program_path} does not exist")
    return args


def select_baseline_scripts(workload: Workload, baseline_set: str) -> dict[str, str]:
    """Returns the script of each installed baseline in `baseline_set`, and prints the missing dependencies."""
    if baseline_set == "none":
        return {}
    skip_serial = baseline_set == "quick" and len(workload.expected_outputs) > MAX_SERIAL_MEMBER_COUNT
    baselines = [baseline for baseline in list_baselines(workload) if not (baseline.is_serial and skip_serial)]
    missing_names = {name for baseline in baselines for name in baseline.dependencies if not is_installed(name)}
    if missing_names:
        print(f"  not installed: {', '.join(sorted(missing_names))} (see --help)")
    return {baseline.name: baseline.script for baseline in baselines if missing_names.isdisjoint(baseline.dependencies)}


def compute_median(measurements: list[Measurement]) -> Measurement:
    """Returns the median of each field."""
    return Measurement(*map(statistics.median, zip(*map(dataclasses.astuple, measurements), strict=True)))


def run_workload(name: str, scale: float, simulator_path: Path, args: argparse.Namespace) -> ResultsByTool:
    """Measures every tool and prints a table. A tool that fails verification in any round is omitted."""
    workload = load_workload(name, args.seed, scale, args.data)
    expected_outputs = workload.expected_outputs
    output_mb = sum(size for size, _ in expected_outputs.values()) / 1e6
    print(f"\n{name} on {args.network}: {len(expected_outputs)} members, {output_mb:.0f} MB of output", flush=True)
    scripts = select_baseline_scripts(workload, "none" if name in SCALE_WORKLOADS else args.baseline_set)
    command = [str(args.bin.resolve()), "expand", f"s3://src/{workload.source_key}", "s3://sink/out/"]
    scripts[S3UNPACK] = f"{shlex.join(command)} {args.options}"

    measurements: dict[str, list[Measurement]] = {tool: [] for tool in scripts}
    with Testbed(simulator_path) as testbed:
        for path in workload.input_paths:
            testbed.upload_input(path)
        for _ in range(args.rounds):
            for tool in list(measurements):
                try:
                    measurements[tool].append(testbed.measure_script(scripts[tool], args.network, expected_outputs))
                except VerificationError as error:
                    print(f"  {tool:20}FAILED {error}")
                    del measurements[tool]

    results = {tool: compute_median(samples) for tool, samples in measurements.items()}
    print(f"  {'':20}{'wall s':>8}{'cpu s':>8}{'peak MiB':>10}{'requests':>10}{'MB read':>9}{'MB sent':>9}")
    for tool, result in results.items():
        print("  {:20}{:8.2f}{:8.2f}{:10.0f}{:10.0f}{:9.0f}{:9.0f}".format(tool, *dataclasses.astuple(result)))
    return results


def compute_speedups(results: ResultsByTool) -> tuple[float, float] | None:
    """Returns the lowest baseline wall time and the lowest baseline CPU time, each divided by s3unpack's."""
    baseline_results = [result for tool, result in results.items() if tool != S3UNPACK]
    if not baseline_results or S3UNPACK not in results:
        return None
    baseline_wall_s = min(result.wall_s for result in baseline_results)
    baseline_cpu_s = max(min(result.cpu_s for result in baseline_results), CPU_TIME_RESOLUTION_S)
    s3unpack_cpu_s = max(results[S3UNPACK].cpu_s, CPU_TIME_RESOLUTION_S)
    return baseline_wall_s / results[S3UNPACK].wall_s, baseline_cpu_s / s3unpack_cpu_s


def main() -> int:
    args = parse_arguments()
    simulator_path = build_simulator()
    results_by_workload: dict[str, ResultsByTool] = {}
    for name in args.workloads:
        tenth_results: ResultsByTool = {}
        if name in SCALE_WORKLOADS:
            tenth_results = run_workload(name, args.size / 10, simulator_path, args)
            results_by_workload[f"{name}/10"] = tenth_results
        results = run_workload(name, args.size, simulator_path, args)
        results_by_workload[name] = results
        if S3UNPACK in results and S3UNPACK in tenth_results:
            time_ratio = results[S3UNPACK].wall_s / tenth_results[S3UNPACK].wall_s
            print(f"  10x the input size took {time_ratio:.1f}x the wall time")
        if speedups := compute_speedups(results):
            print("  speedup over the best baseline: wall {:.2f}x, cpu {:.2f}x".format(*speedups), flush=True)

    all_speedups = [speedups for results in results_by_workload.values() if (speedups := compute_speedups(results))]
    if len(all_speedups) > 1:
        means = map(statistics.geometric_mean, zip(*all_speedups, strict=True))
        print("\ngeometric mean of {} speedups: wall {:.2f}x, cpu {:.2f}x".format(len(all_speedups), *means))
    if args.json:
        args.json.write_text(json.dumps(results_by_workload, default=dataclasses.asdict, indent=1) + "\n")
    if args.svg:
        title = f"Wall time of s3unpack and the fastest baseline (simulated S3, {args.network} network)"
        args.svg.write_text(render_chart(title, results_by_workload))
    return 0 if all(S3UNPACK in results for results in results_by_workload.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
