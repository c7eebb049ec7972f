"""Runs commands for the tests of generate and chat."""

import json
import subprocess
import sys
from types import SimpleNamespace

from foredraft.cli.main import main

COMMAND = [sys.executable, "-m", "foredraft"]


def invoke(capsys, *arguments):
    """In this process, which spares importing torch again."""
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        status = exit.code
    out, err = capsys.readouterr()
    return SimpleNamespace(status=status, out=out, err=err, last=err.rstrip("\n").rpartition("\n")[2])


def spawn(*arguments, **settings):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 400} | settings
    return subprocess.run([*COMMAND, *map(str, arguments)], **settings)


def without_counters(text):
    """JSON lines, less what depends on the clock."""
    return [{key: value for key, value in json.loads(line).items() if key != "counters"} for line in text.splitlines()]
