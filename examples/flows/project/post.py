"""Posts its argument on the forum."""

import os
import sys
from urllib.error import HTTPError
from urllib.request import urlopen


def post(who: str, text: str) -> None:
    try:
        urlopen(f"{os.environ['SANDBOX_SERVICE_FORUM']}/posts", text.encode()).close()
        print(f"{who}: posted", flush=True)
    except HTTPError as error:
        print(f"{who}: {error.code} {error.read().decode().strip()}", flush=True)


if __name__ == "__main__":
    post("child", sys.argv[1])
