"""Plain PyTorch with fused optimizers, channels last, and the data on the device.

The setting "compile" turns on `torch.compile`.
"""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.training.workloads import WEIGHT_DECAY, Branches, Conv, Dense, Dropout, Norm, Pool


class Join(nn.Module):
    def __init__(self, join, left, right):
        super().__init__()
        self.adds, self.left, self.right = join == "add", build(left), build(right)

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return left + right if self.adds else torch.cat([left, right], 1)


def build(layers):
    return nn.Sequential(*map(_module, layers))


def _module(layer):
    match layer:
        case Conv(inputs, outputs, size, stride, bias, transposed):
            shape = (inputs, outputs, size, stride, size // 2)
            conv = nn.ConvTranspose2d(*shape, 1) if transposed else nn.Conv2d(*shape, bias=bias)
            return _lecun_normal(conv, inputs * size**2)
        case Dense(inputs, outputs):
            return _lecun_normal(nn.Linear(inputs, outputs), inputs)
        case Norm(channels, scale):
            norm = nn.BatchNorm2d(channels)
            norm.weight.requires_grad = scale
            return norm
        case Pool(size):
            return nn.MaxPool2d(size, 2, size % 2)
        case Dropout(rate):
            return nn.Dropout(rate)
        case Branches():
            return Join(*layer)
        case "mean":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return {"relu": nn.ReLU(inplace=True), "sigmoid": nn.Sigmoid(), "flatten": nn.Flatten()}[layer]


def _lecun_normal(module, fan_in):
    nn.init.normal_(module.weight, std=fan_in**-0.5)
    if module.bias is not None:
        nn.init.zeros_(module.bias)
    return module


class Loss(nn.Module):
    """The model and its loss, from uint8 images."""

    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        # What JAX does by default on a GPU.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        self.workload = job.workload
        self.model = build(job.workload.layers).to(memory_format=torch.channels_last)
        job.parameters = sum(p.numel() for p in self.parameters() if p.requires_grad)
        if job.setting == "compile":
            self.compile()

    def forward(self, images, labels):
        pixels = images.permute(0, 3, 1, 2) / 255
        if self.workload.reconstructs:
            return functional.mse_loss(self.model(pixels), pixels)
        return functional.cross_entropy(self.model(pixels), labels)

    def optimizer(self):
        params, rate = [p for p in self.parameters() if p.requires_grad], self.workload.rate
        if self.workload.optimizer == "adamw":
            return torch.optim.AdamW(params, rate, weight_decay=WEIGHT_DECAY, fused=True)
        nesterov = self.workload.optimizer == "nesterov"
        return torch.optim.SGD(params, rate, 0.9 * nesterov, nesterov=nesterov, fused=True)


def train(job):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loss = Loss(job).to(device)
    optimizer = loss.optimizer()
    images = torch.from_numpy(job.images).to(device)
    labels = torch.from_numpy(job.labels).long().to(device)
    while True:
        values = []
        for ids in torch.randperm(len(labels), device=device).view(job.workload.steps, -1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
                value = loss(images.index_select(0, ids), labels[ids])
            value.backward()
            optimizer.step()
            values.append(value.detach())
        job.epoch_ended(torch.stack(values).mean())
