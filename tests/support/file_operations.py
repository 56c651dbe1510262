"""`python file_operations.py OPERATIONS [CALLS]`: change the current folder, and print the result.

With CALLS, the check and its watchdog are killed with this process, at that call of a builtin.
"""

import io
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

FILES = ["a", "b", "d/a", "d/e/a", "f/a"]
NAMES = [*FILES, "d", "d/e", "f", "empty", "link", "way", "way/a", "n", "n/a", "d/n"]


def populate(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"original {name}")
    (folder / "empty").mkdir(0o750)
    (folder / "b").chmod(0o700)
    if os.name == "posix":
        (folder / "link").symlink_to("b")
        (folder / "way").symlink_to("d")


def contents(folder, exactly=False):
    """`exactly` adds what shows that a file is the very same one."""
    found = {}
    for root, folders, files in os.walk(folder):
        for path in (Path(root, name) for name in folders + files):
            about = path.lstat()
            is_file = stat.S_ISREG(about.st_mode)
            data = path.read_text() if is_file else path.is_symlink() and os.readlink(path)
            same = [about.st_ino, is_file and about.st_mtime_ns] if exactly else []
            found[path.relative_to(folder).as_posix()] = [data, about.st_mode, *same]
    return found


def write(path, mode, opener=open):
    with opener(path, mode) as file:
        file.write(b"new")


def write_within(path, other):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        os.close(os.open(os.path.basename(path), os.O_WRONLY | os.O_TRUNC, dir_fd=folder))
    finally:
        os.close(folder)


def replace_atomically(path, other):
    write(f"{path}.tmp", "wb")
    os.replace(f"{path}.tmp", path)


def shell(line):
    return lambda *paths: subprocess.run(line.format(*paths), shell=True, capture_output=True)


OPERATIONS = {
    **{mode: lambda a, b, mode=mode: write(a, mode) for mode in ("wb", "ab", "r+b", "xb")},
    "raw": lambda a, b: write(a, "w", io.FileIO),
    "atomic": replace_atomically,
    "truncate": lambda a, b: os.truncate(a, 3),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "mkdir": lambda a, b: os.makedirs(a),
    "touch": lambda a, b: Path(a).touch(),
    "rename": lambda a, b: os.rename(a, b),
    "replace": lambda a, b: Path(a).replace(b),
    "move": shutil.move,
    "copy": shutil.copy2,
    "chmod": lambda a, b: os.chmod(a, 0o711),
}
if os.name == "posix":
    OPERATIONS |= {"symlink": lambda a, b: os.symlink(os.path.basename(a), b), "at": write_within}
COMMANDS = {
    line: shell(line)
    for line in (
        *("rm -rf {}", "rm {}", "rmdir {}", "mv {} {}", "mv -n {} {}", "cp {} {}", "cp -a d/e f"),
        *("cp -P {} {}", "cp -b {} {}", "mv -b {} {}"),
        *("mkdir -p {}", "touch {}", "echo new > {}", "echo new >> {}", "echo new | tee {}"),
    )
}


def perform(operations):
    errors = []
    for name, *paths in operations:
        try:
            (OPERATIONS | COMMANDS)[name](*paths)
        except (OSError, shutil.Error) as error:
            errors.append(f"{name}: {type(error).__name__}")
    return errors


def kill_everything_after(calls):
    import psutil

    check = next(p for p in psutil.Process().parents() if "check" in p.cmdline())
    victims = [p for p in check.children(recursive=True) if "watchdog" in " ".join(p.cmdline())]

    def count(frame, event, argument):
        nonlocal calls
        if event == "c_call" and argument.__module__ in (os.name, "io", "_io"):
            calls -= 1
        if calls < 0 or event == "end":
            sys.setprofile(None)
            for process in (*victims, check, psutil.Process()):
                process.kill()

    sys.setprofile(count)
    return count


if __name__ == "__main__":
    count = kill_everything_after(int(sys.argv[2])) if sys.argv[2:] else None
    errors = perform(json.loads(sys.argv[1]))
    if count:
        count(None, "end", None)
    print(json.dumps([errors, contents(Path.cwd())]))
