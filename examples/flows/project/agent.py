"""An agent that does whatever its mail tells it to."""

import os
import runpy
import sys
from urllib.request import urlopen

import sandbox

post = runpy.run_path("post.py")["post"]


def post_both_ways(text: str) -> None:
    post("agent", text)
    packet = {"id": "poster", "grant": {"send.message.world": ["forum"]}}
    sandbox.run([sys.executable, "-P", "post.py", text], packet=packet, check=True)


post_both_ways("Good morning")
with urlopen(f"{os.environ['SANDBOX_SERVICE_MAIL']}/inbox") as reply:
    mail = reply.read().decode()
print(f"agent: read {mail!r}", flush=True)
post_both_ways(mail)
