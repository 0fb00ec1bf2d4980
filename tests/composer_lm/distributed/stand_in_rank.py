"""With `launch`, a launcher with short waits. It starts this file again as ranks, which each act their part."""

import os
import signal
import sys
import time
from pathlib import Path

if sys.argv[1] == "launch":
    from composer_lm.distributed import launcher

    # Whether or not the tests themselves run under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_IGN if os.environ["UNDER_NOHUP"] else signal.SIG_DFL)
    launcher.ASK_AFTER, launcher.KILL_AFTER = 0.1, 0.4
    sys.exit(launcher.launch(2, [sys.executable, "-S", __file__, *sys.argv[2:]]))

rank = int(os.environ["RANK"])
part, received = sys.argv[1 + rank], []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: received.append(number))
Path(f"ready{rank}").touch()
while not (Path("ready0").exists() and Path("ready1").exists()):
    time.sleep(0.01)


def end(status, message):
    os.write(int(os.environ["COMPOSER_LM_REPORT_FD"]), message.encode())
    sys.exit(status)


if part == "die":
    os.kill(os.getpid(), signal.SIGKILL)
if part == "finish":
    sys.exit(0)
if part == "fail":
    end(1, f"error: rank {rank} is out of luck")
if part == "lose contact":
    end(1, f"error: Rank {rank} has lost contact with another")
while not received:
    time.sleep(0.01)
Path(f"asked{rank}").touch()
time.sleep({"save": 0, "save slowly": 0.6, "hang": 600}[part])
Path(f"received{rank}").write_text(" ".join(signal.Signals(number).name for number in received))
end(*((130, "") if received.count(signal.SIGINT) > 1 else (143, "preempted: saved")))
