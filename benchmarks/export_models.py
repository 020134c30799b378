"""Write the real models that the docs' figures come from, as ONNX files in one folder.

    python benchmarks/export_models.py FOLDER resnet50 minilm bert vit detr piper [--random-weights]

Needs torch, torchvision, timm, transformers and huggingface_hub, which trtfleet itself does not.
"""

from __future__ import annotations

import argparse
import functools
import shutil
from pathlib import Path
from typing import Any

BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "sequence"}


def export(module: Any, path: Path, inputs: dict[str, Any], axes: dict[str, Any]) -> None:
    import torch

    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=[name for name in axes if name not in inputs],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def calling(model: Any, forward: Any) -> Any:
    """A module that holds `model` and runs `forward`, which picks the outputs to export."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return forward(*inputs)

    return Wrapper()


def settle(model: Any) -> None:
    """Settle the batch statistics of random weights, or activations overflow fp16."""
    import torch

    with torch.no_grad():
        for _ in range(30):
            model.train()(torch.rand(4, 3, 96, 96))


def resnet(depth: int, path: Path, pretrained: bool, heavier: bool = False) -> None:
    import timm
    import torch

    # timm starts each block's last scale at zero, which would let a builder drop the block.
    model = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=pretrained, zero_init_last=False)
    if heavier:  # One convolution goes from 3x3 to 9x9, which adds 22% to the model's arithmetic.
        model.layer3[1].conv2 = torch.nn.Conv2d(256, 256, 9, padding=4, bias=False)
    if not pretrained:
        settle(model)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "logits": BATCH}
    export(model, path, {"images": torch.rand(2, 3, 224, 224)}, axes)


def mobilenet(path: Path, pretrained: bool) -> None:
    import timm
    import torch

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=pretrained)
    if not pretrained:
        settle(model)
    export(model, path, {"images": torch.rand(2, 3, 224, 224)}, {"images": BATCH, "logits": BATCH})


def bert(path: Path, pretrained: bool) -> None:
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)  # So that each host of a comparison gets the same file.
    if pretrained:
        model = BertModel.from_pretrained(
            "google-bert/bert-base-uncased", attn_implementation="eager"
        )
    else:
        model = BertModel(BertConfig(attn_implementation="eager"))
    mask = torch.ones(2, 128, dtype=torch.int64)
    mask[1, 100:] = 0  # With no padding in the example, the export would drop the mask.
    module = calling(model, lambda ids, mask: model(ids, attention_mask=mask).last_hidden_state)
    inputs = {"input_ids": torch.randint(0, 1000, (2, 128)), "attention_mask": mask}
    export(module, path, inputs, dict.fromkeys([*inputs, "hidden"], TOKENS))


def vit(path: Path, pretrained: bool) -> None:
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    if pretrained:
        model = ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224", attn_implementation="eager"
        )
    else:
        model = ViTForImageClassification(ViTConfig(num_labels=1000, attn_implementation="eager"))
    module = calling(model, lambda images: model(images).logits)
    export(module, path, {"images": torch.rand(2, 3, 224, 224)}, {"images": BATCH, "logits": BATCH})


def detr(path: Path, pretrained: bool) -> None:
    import torch
    from torchvision.ops import box_convert, nms
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", attn_implementation="eager"
    )

    def detect(image: Any) -> Any:
        found = model(image)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        boxes = box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
        kept = nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept], labels[kept]

    axes = {"images": {2: "height", 3: "width"}}
    axes |= {name: {0: "found"} for name in ("boxes", "scores", "labels")}
    export(calling(model, detect), path, {"images": torch.rand(1, 3, 320, 320)}, axes)


def published(repository: str, file: str) -> Any:
    def download(path: Path, pretrained: bool) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, file), path)

    return download


MODELS = {
    "resnet18": functools.partial(resnet, 18),
    "resnet50": functools.partial(resnet, 50),
    "resnet50-heavier": functools.partial(resnet, 50, heavier=True),
    "mobilenetv3": mobilenet,
    "bert": bert,
    "vit": vit,
    "detr": detr,
    "minilm": published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": published(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument(
        "--random-weights", action="store_true", help="no download; not for detr, minilm or piper"
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        MODELS[name](arguments.folder / f"{name}.onnx", not arguments.random_weights)
