"""Do Horovod's NCCL calls reach this library? Exits with 1 if not. Usage: nccl_loaded.py LIBRARY"""

import json
import subprocess
import sys
from pathlib import Path

import find_nccl


def main(expected: str) -> int:
    find_nccl.main("nccl.json", expected)
    found = json.loads(Path("nccl.json").read_text())
    print(f"expected: {found['expected']}\nHorovod calls: {found['called']} ({found['version']})")
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", found["extension"]])
    if found["version"] is None or b"ncclAllReduce" not in imported:
        print("Horovod calls no shared NCCL: it was built without NCCL, or with a static one")
        return 1
    return int(found["called"] != found["expected"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
