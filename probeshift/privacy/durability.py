"""What a release ledger needs from its file system: durable directory entries and reliable locks."""

import os
from pathlib import Path

lazy import psutil

from probeshift.errors import InputError
from probeshift.files import write_atomically

# On these, a lock may be local to one client, or a lock holder may read another client's writes late.
_NETWORK_FILE_SYSTEMS = frozenset(
    {
        "9p",
        "afpfs",
        "afs",
        "beegfs",
        "ceph",
        "cifs",
        "davfs",
        "drvfs",
        "fakeowner",
        "fuse",
        "glusterfs",
        "gpfs",
    }
    | {
        "lustre",
        "macfuse",
        "nfs",
        "nfs4",
        "osxfuse",
        "panfs",
        "prl_fs",
        "smb3",
        "smbfs",
        "vboxsf",
        "virtiofs",
    }
    | {"webdav", "wekafs"}
)


def write_durably(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically, then sync its directory and the parent, which may be new too."""
    write_atomically(path, content)
    sync_directory(path.parent)
    sync_directory(path.parent.parent)


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` survive a power failure. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def validate_local_file_system(directory: Path) -> None:
    """Raise `InputError` if `directory` is on a network or FUSE file system."""
    resolved = directory.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)
    ]
    # Of two mounts on one mount point, the later one is visible.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and (
        mount.fstype.partition(".")[0] in _NETWORK_FILE_SYSTEMS or "remote" in mount.opts.split(",")
    ):
        raise InputError(
            f"{directory} is on a {mount.fstype} file system, whose locks cannot protect a budget.",
            "Move the state directory to a local disk, set PROBESHIFT_STATE, and run `probeshift budget NAME --adopt`.",
        )
