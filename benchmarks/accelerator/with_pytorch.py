"""`torch.compile` under autocast, with fused AdamW, channels last and the data on the device."""

import importlib.util
import json
import sys
import time

from benchmarks.accelerator import workloads

if not importlib.util.find_spec("torch"):
    print(json.dumps({"skipped": f"{sys.executable} has no PyTorch"}))
    sys.exit()

import torch
from torch import nn
from torch.nn import functional

from benchmarks.training.torch_models import Block


class GPT(nn.Module):
    def __init__(self, workload):
        super().__init__()
        width = workload.width
        self.tokens = nn.Parameter(0.02 * torch.randn(workload.classes, width))
        self.positions = nn.Parameter(0.02 * torch.randn(workload.side, width))
        blocks = (Block(width, workload.heads, 4 * width, True) for _ in range(workload.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, tokens):
        x = functional.embedding(tokens, self.tokens) + self.positions
        return functional.linear(self.blocks(x), self.tokens)


def conv_norm(inputs, outputs, size, stride):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3, 1)
        self.main = nn.Sequential(first, nn.ReLU(), second)
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return functional.relu(self.main(x) + self.skip(x))


def resnet18(classes):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)]
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    return model.to(memory_format=torch.channels_last)


def main():
    workload, _ = workloads.from_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and workload not in workloads.TINY.values():
        print(json.dumps({"skipped": f"PyTorch sees no GPU in {sys.executable}"}))
        return
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = (GPT(workload) if workload.model == "gpt" else resnet18(workload.classes)).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), workloads.RATE, weight_decay=workloads.WEIGHT_DECAY, fused=True
    )

    # Trying the script out on a CPU should need no C++ compiler.
    @torch.compile(backend="inductor" if device == "cuda" else "eager")
    def loss(x, y):
        logits = model(x.permute(0, 3, 1, 2) / 255 if x.dtype == torch.uint8 else x)
        return functional.cross_entropy(logits.flatten(0, -2), y.flatten().long())

    x, y = (torch.from_numpy(array).to(device) for array in workload.data().values())
    times = []
    for _ in range(workloads.ROUNDS + 1):
        values = []
        for ids in torch.randperm(len(y), device=device).view(workload.steps, -1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                value = loss(x[ids], y[ids])
            value.backward()
            optimizer.step()
            values.append(value.detach())
        mean = torch.stack(values).mean().item()
        times.append(time.perf_counter())
    parameters = sum(p.numel() for p in model.parameters())
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    workloads.report(workload, times, mean, parameters, name)


if __name__ == "__main__":
    main()
