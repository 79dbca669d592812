"""Makes up for what Wine 8 lacks, in each Windows Python that `.ci/windows` starts. Tenon itself is left as it is."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

unix_file_name = ctypes.windll.kernel32.wine_get_unix_file_name
unix_file_name.restype = ctypes.c_char_p
run_on_windows = subprocess.run


def run(command, **settings):
    """zig.exe needs file locks that Wine has not implemented. So Linux's zig gets the same arguments."""
    if Path(command[0]).name != "zig.exe":
        return run_on_windows(command, **settings)
    with tempfile.TemporaryDirectory() as folder:
        errors = Path(folder, "errors")
        cache = settings["env"]["ZIG_GLOBAL_CACHE_DIR"]
        # Wine's own working directory may be one that another thread is listing, and then deletes.
        script = 'cd /; export ZIG_GLOBAL_CACHE_DIR="$2" ZIG_LOCAL_CACHE_DIR="$2"; exec 2> "$1"; shift 2; "$@"'
        words = ["/bin/sh", "-c", script, "sh", str(errors), cache, os.environ["LINUX_ZIG"], *command[1:]]
        arguments = [unix_file_name(word) if Path(word).drive else word.encode() for word in words]
        status = ctypes.windll.ntdll["__wine_unix_spawnvp"]((ctypes.c_char_p * (len(words) + 1))(*arguments), True)
        return subprocess.CompletedProcess(command, status, "", errors.read_text())


def symlink(*arguments, **named):
    """Wine claims to make links, and makes none. Windows refuses to, outside Developer Mode."""
    raise OSError(0, "A required privilege is not held by the client", None, 1314)


subprocess.run, os.symlink = run, symlink
