"""How soon an uploaded ResNet-50 answers once it has been unloaded.

    PYTHONPATH=python python3 bench/serve_cold.py --device cuda

It needs PyTorch. Whatever it does not know goes to the server, which it starts.
The weights are random, and each answer is compared with PyTorch's.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import snell
import torch
from serve_client import SNELL, Server
from torch import nn

MODEL = "/v2/repository/models/resnet"


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = convolution(inputs, width, 1), convolution(width, width, 3, stride)
        self.path = nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), convolution(width, 4 * width, 1)
        )
        changes = inputs != 4 * width
        self.shortcut = convolution(inputs, 4 * width, 1, stride) if changes else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


def resnet_50() -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        layers.append(Bottleneck(inputs, width, stride))
        inputs = 4 * width
        layers += [Bottleneck(inputs, width, 1) for _ in range(count - 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def seconds_to_answer(server: Server, image: torch.Tensor, expected: torch.Tensor) -> float:
    pixels = image.numpy().tobytes()
    tensor = {"name": "input", "datatype": "FP32", "shape": list(image.shape)}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(pixels)}}]})
    server.headers = {"Inference-Header-Content-Length": str(len(head))}
    start = time.perf_counter()
    reply = server.json("/v2/models/resnet/infer", head.encode() + pixels)
    seconds = time.perf_counter() - start
    logits = torch.tensor(reply["outputs"][0]["data"])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--snell", type=Path, default=SNELL)
    options, rest = parser.parse_known_args()
    torch.manual_seed(0)
    model, images = resnet_50().eval(), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        case = images[:1], model(images[:1])[0]

    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "resnet.snell")
        batch = {"input": {0: torch.export.Dim("batch", max=64)}}
        snell.export(model, (images,), graph, dynamic_shapes=batch)
        server = Server(["--store", Path(folder, "store"), "--search", "0", *rest], options.snell)

        def after_unloading(pause: float) -> float:
            server.json(MODEL + "/unload", {})
            time.sleep(pause)
            return seconds_to_answer(server, *case)

        try:
            start = time.perf_counter()
            server.json(MODEL + "?batch=input.size(0)", graph.read_bytes(), "PUT")
            result = {
                "upload_seconds": time.perf_counter() - start,
                "loaded_seconds": [seconds_to_answer(server, *case) for _ in range(3)],
                "unloaded_seconds": [after_unloading(2) for _ in range(3)],
                # The server's spare process is then still opening the device.
                "unloaded_again_at_once_seconds": after_unloading(0),
            }
        finally:
            server.stop()
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
