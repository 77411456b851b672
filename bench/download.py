"""The jobs that download through the sandbox's proxy, and their targets."""

from download_server import ADDRESS
from inputs import Inputs
from model import PLAIN, Job, Row, Target

TITLES = {"https": "download 1 GiB over HTTPS", "http": "download 1 GiB over plain HTTP"}
TARGETS = [Target(title, 1.5, over_contender=PLAIN) for title in TITLES.values()]
TOOLS = {"curl": "curl", "ip": "iproute2", "openssl": "openssl"}


def jobs(inputs: Inputs) -> list[Job]:
    """The bytes are only counted, so that no disk hides the proxy's cost. The check compares those of a shorter one."""
    curl, mib = "curl --silent --show-error --fail --insecure", 8 if inputs.quick else 1024
    return [
        Job(
            inputs.generated(10),
            [f"{curl} --output /dev/null --write-out '%{{size_download}}' {scheme}://{ADDRESS}/{mib}"],
            [Row(title)],
            check=f"{curl} {scheme}://{ADDRESS}/8 | cksum",
            allowed_host=ADDRESS,
        )
        for scheme, title in TITLES.items()
    ]
