"""Lightning with its logger, checkpoints and progress bar off, over the PyTorch model.

Its DataLoader fetches whole batches. The setting "examples" fetches one example at a time, as a
DataLoader does by default.
"""

import logging
import warnings

import lightning
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.training.with_pytorch import Loss


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.loss, self.values = job, Loss(job), []

    def training_step(self, batch):
        value = self.loss(*batch)
        self.values.append(value.detach())
        return value

    def on_train_epoch_end(self):
        self.job.epoch_ended(torch.stack(self.values).mean())
        self.values.clear()

    def configure_optimizers(self):
        return self.loss.optimizer()


def train(job):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    examples = TensorDataset(torch.from_numpy(job.images), torch.from_numpy(job.labels).long())
    if job.setting == "examples":
        loader = DataLoader(examples, job.workload.batch_size, shuffle=True)
    else:
        batches = BatchSampler(RandomSampler(examples), job.workload.batch_size, drop_last=False)
        loader = DataLoader(examples, batch_size=None, sampler=batches)
    lightning.Trainer(max_epochs=-1, devices=1, barebones=True).fit(Module(job), loader)
