"""Trains with the real Lightning, Accelerate and Trainer, and notes the records that each step got.

Run as: frameworks.py lightning|accelerate, in a folder that has the dataset `ids`. Ranks are forked
from this process, so that it imports the frameworks once. Spawned loader workers import this file,
which is why the imports are inside the functions.
"""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

sys.modules.update(tensorflow=None, keras=None, pyspark=None)

import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from readers.torch import TaskDataset, TaskLoader  # noqa: E402

WORKERS = {
    "none": {},
    "forked": {"num_workers": 2, "multiprocessing_context": "fork"},
    "spawned": {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
}


def dataset():
    return TaskDataset("ids", decode=True, shuffle=True)


def note(run, rank, epoch, ids):
    with open(f"{run}.{rank}.jsonl", "a") as file:
        print(json.dumps([epoch, ids.tolist()]), file=file)


def choose_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        os.environ["MASTER_PORT"] = str(server.getsockname()[1])


def run_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            torch.manual_seed(0)
            self.run, self.layer = run, torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            note(self.run, self.global_rank, self.current_epoch, batch["id"])
            if self.run == "whole" and self.global_step == 9:  # As an exception's checkpoint is.
                self.trainer.save_checkpoint("whole/in-step.ckpt")
            inputs = batch["id"][:, None] / 100
            return (self.layer(inputs) - inputs.sin()).square().mean()

        def on_train_end(self):
            weights = [parameter.item() for parameter in self.parameters()]
            Path(f"{self.run}.weights").write_text(json.dumps(weights))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def fit(run, loader, resume=None, devices=2, save=None, **options):
        choose_port()
        saving = ModelCheckpoint(run, "{step}", save_top_k=-1, **save or {})
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy="ddp_fork",
            logger=False,
            enable_progress_bar=False,
            callbacks=[saving],
            **options or {"max_epochs": 2},
        )
        trainer.fit(Model(run), loader, ckpt_path=resume and f"{resume}.ckpt")

    def loader(workers="forked"):
        return TaskLoader(dataset(), batch_size=5, **WORKERS[workers])

    for name, workers in WORKERS.items():
        fit(f"plain-{name}", DataLoader(dataset(), batch_size=5, **workers))
    fit("whole", loader(), save={"every_n_train_steps": 1})
    fit("at-step-7", loader("spawned"), "whole/step=7")
    fit("at-step-21", loader(), "whole/step=21", save={"every_n_train_steps": 1})
    fit("in-step", loader(), "whole/in-step")
    fit("at-step-30", loader(), "at-step-21/step=30")  # This run is resumed for the second time.
    fit("on-three", loader("none"), "whole/step=12", devices=3)
    fit("at-epoch-end", loader(), "plain-forked/step=21")
    fit("plain-resumed", DataLoader(dataset(), 5, **WORKERS["forked"]), "plain-forked/step=21")
    fit("stopped", loader(), max_steps=7)
    fit("after-max-steps", loader(), "stopped/step=7", max_steps=42)
    limited = {"max_epochs": 2, "limit_train_batches": 4}
    next(iter(looked_at := loader("none")))
    fit("limited", looked_at, save={"every_n_train_steps": 1}, **limited)
    fit("at-limit", loader("none"), "limited/step=4", **limited)
    fit("limited-on-one", loader("none"), "limited/step=3", devices=1, **limited)


def run_accelerate():
    import accelerate
    import transformers

    class OwnLoaderTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return TaskLoader(self.train_dataset, 5, **WORKERS["forked"])

    def loop(run, workers, prepare=True, **configuration):
        accelerator = accelerate.Accelerator(
            cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**configuration)
        )
        loader = (DataLoader if prepare else TaskLoader)(dataset(), 5, **WORKERS[workers])
        loader = accelerator.prepare(loader) if prepare else loader
        for epoch in range(2):
            batches = list(loader)
            assert len(batches) == len(loader)
            for batch in batches:
                note(run, accelerator.process_index, epoch, batch["id"])
        return accelerator

    def tracked(accelerator):
        state = None
        for steps in (21, 4, 17):
            records = dataset()
            loader = accelerator.prepare(DataLoader(records, 5, **WORKERS["forked"]))
            if state:
                records.load_state_dict(state)
            while steps:
                for batch in records.track(loader):
                    note("tracked", accelerator.process_index, records.epoch, batch["id"])
                    state = records.state_dict()
                    if not (steps := steps - 1):
                        break

    def train(run, workers, resume=None, trainer_class=transformers.Trainer):
        class Model(torch.nn.Linear):
            def forward(self, id):
                note(run, arguments.process_index, trainer.state.global_step // 21, id)
                return {"loss": super().forward(id[:, None].float()).mean()}

        options = {f"dataloader_{name}": value for name, value in WORKERS[workers].items()}
        arguments = transformers.TrainingArguments(
            run,
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=2,
            per_device_train_batch_size=5,
            save_steps=25,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = trainer_class(Model(1, 1), arguments, train_dataset=dataset())
        trainer.train(resume_from_checkpoint=resume)

    def run_rank(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in place.items()})
        for name in WORKERS:
            accelerator = loop(f"prepared-{name}", name)
        tracked(accelerator)
        loop("undispatched", "forked", dispatch_batches=False)
        loop("unprepared", "forked", prepare=False)
        for name in WORKERS:
            train(f"trainer-{name}", name)
        train("trainer-resumed", "forked", "trainer-forked/checkpoint-25")
        train("own-loader", "none", None, OwnLoaderTrainer)
        train("own-loader-resumed", "none", "own-loader/checkpoint-25", OwnLoaderTrainer)

    choose_port()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(250)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]


if __name__ == "__main__":
    {"lightning": run_lightning, "accelerate": run_accelerate}[sys.argv[1]]()
