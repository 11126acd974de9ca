"""The workloads' PyTorch modules. Treadle imports these same ones where a workload says so."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.training.workloads import (
    PATCH,
    Branches,
    Conv,
    Dense,
    Dropout,
    Norm,
    Pool,
    Transformer,
)


def build(job):
    torch.manual_seed(0)
    layers = job.workload.layers
    if not isinstance(layers, Transformer):
        module = _sequence(layers)
    else:
        module = (GPT if layers.kind == "gpt" else _from_transformers)(layers, job.workload.side)
    job.parameters = sum(p.numel() for p in module.parameters() if p.requires_grad)
    return module.train()


def _from_transformers(model, side):
    import transformers

    if model.kind == "gpt2":
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    sizes = {
        "num_hidden_layers": model.depth,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "intermediate_size": model.hidden,
    }
    if model.kind == "llama":
        config = transformers.LlamaConfig(vocab_size=model.outputs, **sizes)
        return transformers.LlamaForCausalLM(config)
    sizes |= {"image_size": side, "patch_size": PATCH, "num_labels": model.outputs}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))


class Block(nn.Module):
    def __init__(self, width, heads, hidden, bias):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, bias=bias)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        up, down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)
        self.mlp = nn.Sequential(nn.LayerNorm(width, bias=bias), up, nn.GELU("tanh"), down)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*qkv.chunk(3, 1), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """The model of `examples/shakespeare.py`."""

    def __init__(self, model, side):
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(model.outputs, model.width))
        self.positions = nn.Parameter(torch.empty(side - 1, model.width))
        blocks = (Block(model.width, model.heads, model.hidden, False) for _ in range(model.depth))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(model.width, bias=False))
        for matrix in (p for p in self.parameters() if p.ndim > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens):
        x = functional.embedding(tokens, self.tokens) + self.positions
        return functional.linear(self.blocks(x), self.tokens)


class Join(nn.Module):
    def __init__(self, join, left, right):
        super().__init__()
        self.adds, self.left, self.right = join == "add", _sequence(left), _sequence(right)

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return left + right if self.adds else torch.cat([left, right], 1)


def _sequence(layers):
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
