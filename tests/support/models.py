"""Well-known networks in plain torch, for the tests and the benchmarks."""

from collections import OrderedDict

import torch
from torch import nn


def alexnet_front():
    """AlexNet's convolutions and its first dropout. Images are at least 63 pixels a side."""
    layers = []
    plan = [(3, 64, 11, 4, 2), (64, 192, 5, 1, 2), (192, 384, 3, 1, 1), (384, 256, 3, 1, 1)]
    for index, shape in enumerate([*plan, (256, 256, 3, 1, 1)]):
        layers += [nn.Conv2d(*shape), nn.ReLU(inplace=True)]
        if index in (0, 1, 4):
            layers.append(nn.MaxPool2d(3, 2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Dropout())


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def resnet18(classes=1000, width=64):
    """ResNet-18, with the names that published weights use. A smaller `width` makes it cheap."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = width
    for number, stride in enumerate([1, 2, 2, 2], start=1):
        wider = channels * stride
        blocks = ResidualBlock(channels, wider, stride), ResidualBlock(wider, wider, 1)
        layers[f"layer{number}"] = nn.Sequential(*blocks)
        channels = wider
    layers.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, classes)
    )
    return nn.Sequential(layers)


def transformer_encoder(width=32, layers=2):
    """Takes (batch, length, width). It has dropout."""
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class Lstm(nn.Module):
    """Two layers with dropout between them. Takes (batch, length, width)."""

    def __init__(self, width=16):
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.25, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Logits(nn.Module):
    """Makes a Hugging Face model return one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def small_decoder():
    """Hugging Face's GPT-2 with random weights. Takes token numbers below 64."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 64, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4}
    return Logits(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))).train()


def small_network():
    """Takes (batch, 4). It has weights, buffers that the forward changes, and random draws."""
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3)
    )


def tiny_ops(x, count=1000):
    """A chain of `count` ops, each too small for its kernel's time to matter."""
    for _ in range(count // 2):
        x = (x * 1.01).sin()
    return x


# Each model's constructor, and a function that makes an input for it.
MODELS = {
    "alexnet": (alexnet_front, lambda: torch.randn(2, 3, 96, 96)),
    "resnet18": (resnet18, lambda: torch.randn(2, 3, 64, 64)),
    "transformer": (transformer_encoder, lambda: torch.randn(2, 7, 32)),
    "lstm": (Lstm, lambda: torch.randn(2, 5, 16)),
    "decoder": (small_decoder, lambda: torch.randint(64, (2, 9))),
}
