"""`tflq targets`"""

import argparse
import json

from tflite_quantizer.cli.options import Output
from tflite_quantizer.targets.loading import find_target, locate, target_names
from tflite_quantizer.utils import text

FACTS = {"about": "", "ran": "Run on: ", "read": "Only read: "}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "print this profile, ready to edit. A file of your own is checked first"
    parser.add_argument("name", nargs="?", metavar="NAME|FILE", help=what)


def run(arguments: argparse.Namespace) -> Output:
    if arguments.name:
        name, content = find_target(arguments.name).name, locate(arguments.name).read_bytes()
        if arguments.json:
            return {"name": name, "profile": json.loads(content)}
        return content.decode(json.detect_encoding(content)).rstrip()
    listed = {name: {k: getattr(find_target(name), k) for k in FACTS} for name in target_names()}
    rows = (
        (name * (key == "about"), FACTS[key] + fact)
        for name, facts in listed.items()
        for key, fact in facts.items()
        if fact
    )
    return {"targets": listed} if arguments.json else "\n".join(text.table(rows))
