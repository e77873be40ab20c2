"""What really happened, in order: one file, to which the tools, the model and the driver each append."""

import json


def record(path, kind, **facts):
    # One write to a file opened for appending: whole and in order, even from a process that is then killed.
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps({"kind": kind, **facts}).encode() + b"\n")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
