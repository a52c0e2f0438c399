"""Two ranks with two loader workers each read a dataset, are killed, and go on from saved state.

Run as: ranks.py DATASET FOLDER. TensorFlow and Spark can't be imported here.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

sys.modules.update(tensorflow=None, keras=None, pyspark=None)

import torch  # noqa: E402

from readers.torch import TaskDataset  # noqa: E402


def train(rank, source, folder, phase):
    os.setpgrp()  # So that the kill below takes this rank and its workers, and nothing else.
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/{phase}", rank=rank, world_size=2
    )
    dataset = TaskDataset(source, decode=True, shuffle=True, records_per_task=8, shuffle_window=32)
    if phase == "resumed":
        dataset.load_state_dict(json.loads((folder / "state-0").read_text()))
    loader = torch.utils.data.DataLoader(dataset, batch_size=7, num_workers=2)
    for epoch in range(dataset.epoch, 2):
        dataset.set_epoch(epoch)
        for step, batch in enumerate(dataset.track(loader)):
            # This would hang if one rank had more steps than the other.
            torch.distributed.all_reduce(torch.ones(1))
            with open(folder / f"seen-{rank}", "a") as seen:
                print(json.dumps([epoch, batch["id"].tolist()]), file=seen)
            if phase == "first" and step == 4:
                (folder / f"state-{rank}").write_text(json.dumps(dataset.state_dict()))
                while not (folder / f"state-{1 - rank}").exists():
                    time.sleep(0.01)
                os.killpg(0, signal.SIGKILL)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for phase, status in [("first", -signal.SIGKILL), ("resumed", 0)]:
        arguments = (sys.argv[1], Path(sys.argv[2]), phase)
        ranks = [fork.Process(target=train, args=(rank, *arguments)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(100)
            process.kill()
        assert [process.exitcode for process in ranks] == [status, status]
