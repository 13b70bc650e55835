"""Provide the S3 server that the tests start: MinIO from PATH, or else conda-forge's build.

Run it with the Python of the tests' environment, into whose ``bin`` folder it links the server.
"""

import shutil
import subprocess
import sys
from pathlib import Path


def main() -> None:
    prefix = Path(sys.prefix)
    link, target = prefix / "bin/minio", prefix / "minio-server"
    if shutil.which("minio") or link.exists():
        return
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        sys.exit(
            "The tests of object stores need MinIO. Put `minio` on PATH, or install micromamba, "
            "with which this script fetches conda-forge's minio-server."
        )
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = [micromamba, "create", "--yes", "--quiet", "--prefix", str(target), *channel]
    if subprocess.run([*command, "minio-server"]).returncode:
        sys.exit("micromamba could not install minio-server. Put a `minio` on PATH instead.")
    link.unlink(missing_ok=True)
    link.symlink_to(target / "bin/minio")


if __name__ == "__main__":
    main()
