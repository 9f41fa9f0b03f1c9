"""Creates a MinIO user with the template's bucket policies, and prints its keys. Arguments: TEMPLATE NAME=VALUE..."""

import json
import os
import re
import secrets
import sys
from typing import Any

from cfnlint.decode import cfn_yaml
from minio import MinioAdmin
from minio.credentials import EnvAWSProvider

Json = Any


def collect_statements(template: Json, parameters: dict[str, str]) -> Json:
    values = {name: parameter.get("Default") for name, parameter in template["Parameters"].items()}
    values |= parameters | {"AWS::Partition": "aws", "AWS::NoValue": None}

    def resolve_node(node: Json) -> Json:
        match node:
            case {"Ref": name}:
                return values[name]
            case {"Fn::Sub": text}:
                return re.sub(r"\$\{(.+?)\}", lambda match: values[match[1]], text)
            case {"Fn::If": [condition, true_value, false_value]}:
                return resolve_node(true_value if resolve_node(template["Conditions"][condition]) else false_value)
            case {"Fn::Equals": [left, right]}:
                return resolve_node(left) == resolve_node(right)
            case {"Fn::Not": [condition]}:
                return not resolve_node(condition)
            case dict():
                return {key: resolve_node(value) for key, value in node.items()}
            case list():
                return [item for item in map(resolve_node, node) if item is not None]
        return node

    policies = [template["Resources"][name]["Properties"]["PolicyDocument"] for name in ("ReadSource", "WriteDest")]
    return [statement for policy in policies for statement in resolve_node(policy["Statement"])]


def main(template_path: str, *arguments: str) -> None:
    parameters = dict(argument.split("=", 1) for argument in arguments)
    policy = {"Version": "2012-10-17", "Statement": collect_statements(cfn_yaml.load(template_path), parameters)}
    name = secrets.token_hex(8)
    secret = secrets.token_hex(16)
    endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    admin = MinioAdmin(endpoint=endpoint, credentials=EnvAWSProvider(), secure=False)
    admin.user_add(name, secret)
    admin.policy_add(name, policy=policy)
    admin.policy_set(name, user=name)
    print(json.dumps({"id": name, "secret": secret}))


if __name__ == "__main__":
    main(*sys.argv[1:])
