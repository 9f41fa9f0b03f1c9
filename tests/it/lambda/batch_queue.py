"""Creates a Batch job queue and definition on moto, or prints the job that was submitted to them."""

import json
import os
import sys
import urllib.request

import boto3


def create_queue(name: str) -> None:
    # Otherwise moto would try to run the job in Docker.
    config = json.dumps({"batch": {"use_docker": False}}).encode()
    url = os.environ["AWS_ENDPOINT_URL"] + "/moto-api/config"
    urllib.request.urlopen(urllib.request.Request(url, config, {"Content-Type": "application/json"})).close()

    batch = boto3.client("batch")
    role = boto3.client("iam").create_role(RoleName=name, AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    compute = batch.create_compute_environment(computeEnvironmentName=name, type="UNMANAGED", serviceRole=role)
    order = [{"order": 1, "computeEnvironment": compute["computeEnvironmentArn"]}]
    batch.create_job_queue(jobQueueName=name, state="ENABLED", priority=1, computeEnvironmentOrder=order)
    container = {"image": "s3unpack", "vcpus": 2, "memory": 4096}
    batch.register_job_definition(jobDefinitionName=name, type="container", containerProperties=container)


def describe_job(name: str) -> None:
    batch = boto3.client("batch")
    jobs = batch.list_jobs(jobQueue=name, jobStatus="SUCCEEDED")["jobSummaryList"]
    (array_job_id,) = [job["jobId"] for job in jobs if ":" not in job["jobId"]]
    print(json.dumps(batch.describe_jobs(jobs=[array_job_id])["jobs"][0]))


if __name__ == "__main__":
    {"create": create_queue, "describe": describe_job}[sys.argv[1]](sys.argv[2])
