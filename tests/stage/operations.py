"""Does the file operations in its argument, and prints how each went."""

import errno
import json
import os
import shutil
import sys


def put(path, text, mode):
    with open(path, mode) as file:
        file.write(text)


def replace_with_folder(path, text):
    os.unlink(path)
    os.mkdir(path)
    put(f"{path}/a", text, "w")


def replace_with_file(path, text):
    shutil.rmtree(path)
    put(path, text, "w")


OPERATIONS = {
    "write": lambda path, _, text: put(path, text, "w"),
    "append": lambda path, _, text: put(path, text, "a"),
    "truncate": lambda path, *_: os.truncate(path, 1),
    "mkdir": lambda path, *_: os.mkdir(path),
    "unlink": lambda path, *_: os.unlink(path),
    "rmdir": lambda path, *_: os.rmdir(path),
    "rmtree": lambda path, *_: shutil.rmtree(path),
    "rename": lambda path, other, _: os.rename(path, other),
    "link": lambda path, other, _: os.link(path, other) if not os.path.islink(path) else None,
    "symlink": lambda path, other, _: os.symlink(path, other),
    "chmod": lambda path, _, text: os.chmod(path, (0o700, 0o755, 0o750)[int(text) % 3]),
    "to folder": lambda path, _, text: replace_with_folder(path, text),
    "to file": lambda path, _, text: replace_with_file(path, text),
}


def pick(number, name):
    """A path that exists, or with `name` one in a folder that does."""
    found = sorted(os.walk("."))
    if name:
        return os.path.normpath(f"{found[number % len(found)][0]}/{name}")
    paths = sorted(f"{top}/{one}" for top, folders, files in found for one in folders + files)
    return os.path.normpath(paths[number % len(paths)]) if paths else "a"


if __name__ == "__main__":
    for name, first, second, text in json.loads(sys.argv[1]):
        path, other = pick(*first), pick(*second)
        try:
            OPERATIONS[name](path, other, text)
            print(name, path, other, "ok")
        except OSError as error:
            print(name, path, other, errno.errorcode.get(error.errno))
